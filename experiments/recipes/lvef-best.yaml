# What `ucvme fit` assembles when it is given nothing.
{}
