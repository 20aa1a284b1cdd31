# What `ucvme fit` does when it is given only a small encoder.
encoder: resnet18.tv_in1k
