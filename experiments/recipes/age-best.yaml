# The default recipe, which is the best that we found. Only the scoring differs: bf16 halves its time.
predict_precision: auto
