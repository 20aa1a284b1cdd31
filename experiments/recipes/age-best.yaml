# The default recipe, which is the best that we found, but scored in bf16 to save time.
predict_precision: auto
