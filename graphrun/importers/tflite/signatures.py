"""Choose the subgraph to import, where a file has several signatures."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from graphrun.errors import GraphrunError, listing
from graphrun.formats.storage.notes import note
from graphrun.importers.request import Request
from graphrun.importers.tflite.reader import Subgraph

_DEFAULT = "serving_default"


def chosen_signature(
    subgraphs: Sequence[Subgraph], signatures: Mapping[str, int], request: Request
) -> tuple[int, Request]:
    """The subgraph's index, and the request without the signature's key among its outputs.

    A signature is chosen by its key, by values that only it has, or by being the default.
    """
    values = {key: {x.name for x in subgraphs[at].tensors} for key, at in signatures.items()}
    every = {name for names in values.values() for name in names}
    wanted = request.outputs or ()
    keys = [name for name in wanted if name in signatures and name not in every]
    request = replace(request, outputs=tuple(name for name in wanted if name not in keys) or None)
    fitting = keys or [key for key in signatures if every.intersection(wanted) <= values[key]]
    if len({signatures[key] for key in fitting}) == 1:
        return signatures[fitting[0]], request
    if not signatures:
        return 0, request
    offers = "; ".join(
        f"{key!r} gives {listing(x.name for x in subgraphs[at].outputs)}"
        for key, at in signatures.items()
    )
    advice = f"To choose a signature, name it with --output or, in Python, outputs=[...]: {offers}."
    if keys or not fitting:
        raise GraphrunError(f"those outputs belong to different signatures. {advice}")
    if _DEFAULT not in fitting:
        raise GraphrunError(f"it has several signatures, and none is the default. {advice}")
    note(f"only its signature {_DEFAULT!r} is read. {advice}")
    return signatures[_DEFAULT], request
