"""Comparing what a release wrote with what a later one reads, which may have more fields."""


def within(old, new):
    """`new`, without the fields that have been added since `old` was recorded."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: within(old[key], new[key]) for key in old.keys() & new.keys()}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [within(*pair) for pair in zip(old, new, strict=True)]
    return new
