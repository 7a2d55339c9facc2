"""`octavo serve`: the three services as child processes of one."""
