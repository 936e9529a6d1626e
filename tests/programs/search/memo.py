"""`functools.cache`, but all emptied together: between searches, and when the code changes."""

import functools

_caches = []


def memo(function):
    _caches.append(cached := functools.cache(function))
    return cached


def forget():
    for cached in _caches:
        cached.cache_clear()
