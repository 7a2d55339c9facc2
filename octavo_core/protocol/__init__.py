"""What routers, schedulers and workers say to each other."""
