"""Small values that become huge, or endless, when they are written out."""


def doubled(times):
    value = [1]
    for _ in range(times):
        value = [value, value]
    return value


def circular():
    value = {}
    value["again"] = value
    return value
