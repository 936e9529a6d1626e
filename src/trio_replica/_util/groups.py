"""Looking inside exception groups."""


def leaves(error: BaseException) -> list[BaseException]:
    """Every exception in `error` that is not itself a group, in order."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in leaves(inner)]
    return [error]
