"""Objects with a state, for tests of `extra`."""


class Box:
    """An object whose state is its attributes. It takes whatever it is given, and so shows what that was."""

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, entries):
        vars(self).update(entries)
