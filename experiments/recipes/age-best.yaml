# The default recipe for images, scored in bf16 where the hardware has it.
predict_precision: auto
