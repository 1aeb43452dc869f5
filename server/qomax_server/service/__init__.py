"""The running server: the gRPC servicer, the commit loop and the study cache."""
