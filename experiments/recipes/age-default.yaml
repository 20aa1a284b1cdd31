# What `ucvme fit` does when it is given nothing.
{}
