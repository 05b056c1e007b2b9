def enable_args_parsing():
    pass
