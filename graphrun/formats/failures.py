"""Tell a damaged file from a fault of graphrun's own, when reading raises an exception."""

from traceback import walk_tb

from google.protobuf.message import DecodeError

from graphrun.errors import GraphrunError, cause_of, printable


class InternalError(GraphrunError):
    """graphrun's own code raised an exception. That says nothing about the user's file."""


def explained(error: Exception, system: str) -> GraphrunError:
    """The error to show for an exception raised while reading a model of `system`.

    Only a parser's refusal of the bytes counts as damage. A reader that finds any other damage
    raises a GraphrunError itself.
    """
    if isinstance(error, GraphrunError):
        return error
    places = [(frame.f_globals.get("__name__", ""), n) for frame, n in walk_tb(error.__traceback__)]
    # FlatBuffers has no error class: a bad offset fails in whatever way its read does.
    if isinstance(error, DecodeError) or places[-1][0].startswith("flatbuffers."):
        return damaged(system)
    module, line = [place for place in places if place[0].startswith("graphrun.")][-1]
    return InternalError(
        f"graphrun had an internal error, in {module} at line {line} "
        f"({printable(cause_of(error))}). If {system} itself loads this model, please report it."
    )


def damaged(system: str, sign: str = "") -> GraphrunError:
    """The error for a file that breaks its format. `sign` says how that shows."""
    article = "an" if system.startswith("X") else "a"
    return GraphrunError(
        f"it is {article} {system} model that is cut short or damaged{sign and ': '}{sign}. "
        "Save or download it again."
    )
