"""Where each of a module's arguments and results lies in its containers."""

from collections.abc import Iterator, Mapping
from typing import Any

from graphrun.formats.failures import damaged
from graphrun.importers.pytorch import schema
from graphrun.importers.pytorch.schema import SYSTEM, TreeSpec

# A step into a container: a key or a field, or else a position.
_Path = tuple[str | int, ...]


def output_names(module: schema.GraphModule, count: int) -> list[str]:
    """Keys and fields joined with dots, such as `boxes.0`. A result under no key is `output_N`."""
    signature = module.module_call_graph[0].signature if module.module_call_graph else None
    if signature is None:
        return [f"output_{at}" for at in range(count)]
    _, tree = schema.parsed(signature.out_spec, tuple[int, TreeSpec])
    paths = list(_paths(tree, module.treespec_namedtuple_fields))
    if len(paths) != count:
        raise damaged(SYSTEM, f"it has {count} outputs, but a structure for {len(paths)}")
    return [_name(path, at) for at, path in enumerate(paths)]


def argument_paths(module: schema.GraphModule) -> Iterator[tuple[str, ...]]:
    """For each of the user's inputs: its argument's name, and the steps from there to it."""
    signature = module.module_call_graph[0].signature if module.module_call_graph else None
    if signature is None:
        return
    _, tree = schema.parsed(signature.in_spec, tuple[int, TreeSpec])
    names: dict[str | int, str] = dict(enumerate(signature.forward_arg_names or ()))
    # The first step chooses between the positional arguments and the keywords.
    for path in _paths(tree, module.treespec_namedtuple_fields):
        yield (*(names.get(x, str(x)) for x in path[1:2]), *map(str, path[2:]))


def _name(path: _Path, at: int) -> str:
    if all(isinstance(step, int) for step in path):
        return f"output_{at}"
    return "output_" * isinstance(path[0], int) + ".".join(map(str, path))


def _paths(tree: TreeSpec, fields: Mapping[str, schema.Fields]) -> Iterator[_Path]:
    if tree.type is None:
        yield ()
    keys = _keys(tree, fields)
    has_keys = isinstance(keys, list) and len(keys) == len(tree.children_spec)
    for at, child in enumerate(tree.children_spec):
        step = str(keys[at]) if has_keys else at
        yield from ((step, *path) for path in _paths(child, fields))


def _keys(tree: TreeSpec, fields: Mapping[str, schema.Fields]) -> Any:
    """Each kind of container keeps its keys in its own way."""
    context = tree.context
    if isinstance(context, dict):  # A defaultdict.
        return context.get("dict_context")
    if isinstance(context, str) and context in fields:
        return fields[context].field_names
    if isinstance(context, str) and context.startswith("["):
        context = schema.parsed(context, list)
    # A dataclass lists the fields that it has, and then those that are None.
    is_dataclass = isinstance(context, list) and context and isinstance(context[0], list)
    return context[0] if is_dataclass and not str(tree.type).endswith("ict") else context
