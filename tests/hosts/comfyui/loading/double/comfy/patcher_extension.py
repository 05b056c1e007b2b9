class WrappersMP:
    OUTER_SAMPLE, SAMPLER_SAMPLE = "outer_sample", "sampler_sample"


class CallbacksMP:
    ON_CLEANUP = "on_cleanup"


class WrapperExecutor:
    """Each wrapper gets, as its first argument, one that runs those after it."""

    def __init__(self, original, class_obj, wrappers):
        self.original, self.class_obj, self.wrappers = original, class_obj, wrappers

    def __call__(self, *args, **kwargs):
        if not self.wrappers:
            return self.original(*args, **kwargs)
        return self.wrappers[0](WrapperExecutor(self.original, self.class_obj, self.wrappers[1:]), *args, **kwargs)


def copy_nested_dicts(table):
    if isinstance(table, dict):
        return {key: copy_nested_dicts(each) for key, each in table.items()}
    return list(table) if isinstance(table, list) else table
