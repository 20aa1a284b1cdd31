# A larger encoder under adapters, which bring their own defaults. docs/results.md has the search.
encoder: vit_base_patch14_dinov2.lvd142m
adapter_rank: 8
predict_precision: auto
