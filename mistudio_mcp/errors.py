"""The two ways in which work stops on purpose."""


class Refusal(Exception):
    """A request that cannot be served. The message says what was wrong and what to do instead."""


class Cancelled(BaseException):
    """Unwinds a job that is no longer wanted. Not an Exception, so that libraries let it through."""
