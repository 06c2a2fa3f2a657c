"""Plant one small fault at a time in an importer, and list those that its cases let through.

    python -m tests.importers.plant_faults FORMAT [MODULE...]

FORMAT is a folder here with `CASES` in its test_cases.py. A MODULE is named below graphrun,
such as `importers.arrays`. By default, the modules are those of the format's ops.
"""

import ast
import copy
import inspect
import signal
import sys
import warnings
from collections import defaultdict
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from tests.importers.checks import check_import

# Each ONNX op is mistaken for the next of its family.
FAMILIES = """Add Sub, Mul Div, Max Min, And Or, Sin Cos, Floor Ceil Round, Exp Log, Sigmoid Tanh,
    Less LessOrEqual, Greater GreaterOrEqual Equal, ArgMax ArgMin, Softmax LogSoftmax, Sqrt Abs Neg,
    Relu Softplus, ReduceMax ReduceMin, ReduceSum ReduceMean ReduceProd, ReduceL1 ReduceL2,
    IsNaN IsInf, DepthToSpace SpaceToDepth, RandomUniformLike RandomNormalLike, max_pool
    average_pool, channels_first channels_last"""
MISTAKEN_FOR = {
    name: family[(at + 1) % len(family)]
    for family in map(str.split, FAMILIES.split(","))
    for at, name in enumerate(family)
}
PAIRS = [
    *((ast.Add, ast.Sub), (ast.Mult, ast.Div), (ast.And, ast.Or), (ast.BitAnd, ast.BitOr)),
    *((ast.Lt, ast.LtE), (ast.Gt, ast.GtE), (ast.Eq, ast.NotEq)),
]
OPERATORS = dict(PAIRS) | {second: first for first, second in PAIRS}
COMMUTATIVE = {"Add", "Mul", "Max", "Min", "And", "Or", "Equal", "Concat"}
SECONDS_PER_CASE = 20


def variants(node):
    """Faulty versions of one node of the syntax tree."""

    def changed(**fields):
        return type(node)(**{**dict(ast.iter_fields(node)), **fields})

    match node:
        case ast.Constant(bool(value)):
            yield ast.Constant(not value)
        case ast.Constant(int(value)) if value < 30:  # 1 is often a flag, for which 2 is the same.
            yield ast.Constant(0 if value == 1 else value + 1)
        case ast.Constant(float(value)):
            yield ast.Constant(value * 1.1 if abs(value) > 1e-4 else value * 100 or 0.1)
        case ast.Constant(str(value)) if value in MISTAKEN_FOR:
            yield ast.Constant(MISTAKEN_FOR[value])
        case ast.Attribute(attr=name) if name in MISTAKEN_FOR:
            yield changed(attr=MISTAKEN_FOR[name])
        case ast.BinOp(op=op) | ast.BoolOp(op=op) | ast.AugAssign(op=op) if type(op) in OPERATORS:
            yield changed(op=OPERATORS[type(op)]())
        case ast.Compare(ops=[op]) if type(op) in OPERATORS:
            yield changed(ops=[OPERATORS[type(op)]()])
        case ast.UnaryOp(operand=operand):
            yield operand
        case ast.IfExp() | ast.If():
            yield from (changed(test=ast.Constant(always)) for always in (True, False))
        case ast.Call(ast.Name("abs"), [operand]):
            yield operand
        case ast.Call(ast.Attribute(attr=name), arguments, keywords):
            for lost in keywords:
                yield changed(keywords=[keyword for keyword in keywords if keyword is not lost])
            if name[0].isupper() and arguments and not isinstance(arguments[0], ast.Starred):
                yield arguments[0]
                if len(arguments) > 1 and name not in COMMUTATIVE:
                    yield changed(args=[*arguments[:-2], arguments[-1], arguments[-2]])


def places(node):
    """The nodes that compute something: not the checks, messages, signatures or annotations."""
    is_check = isinstance(node, ast.Call) and getattr(node.func, "id", "") == "require"
    is_check |= isinstance(node, ast.keyword) and node.arg == "strict"
    if is_check or isinstance(node, ast.Raise | ast.Assert | ast.arguments):
        return
    yield node
    for field, value in ast.iter_fields(node):
        if field not in ("decorator_list", "returns", "annotation"):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST):
                    yield from places(child)


@contextmanager
def planted(module, tree, statement, place, variant):
    """Run with `variant` at `place`, which is in a top-level function or table of `module`."""
    faulty = copy.deepcopy(statement, {id(place): variant})
    before = dict(vars(module))

    def execute(node, names):
        code = ast.fix_missing_locations(ast.Module([node], []))
        exec(compile(code, module.__file__, "exec"), names)

    if isinstance(statement, ast.FunctionDef):
        faulty.decorator_list, names = [], dict(before)
        execute(faulty, names)
        function = inspect.unwrap(before[statement.name])
        code, function.__code__ = function.__code__, names[statement.name].__code__
        try:
            yield
        finally:
            function.__code__ = code
    else:
        try:
            execute(faulty, vars(module))
            for later in tree.body[tree.body.index(statement) + 1 :]:
                if isinstance(later, ast.Assign | ast.AnnAssign):
                    execute(later, vars(module))
            yield
        finally:
            vars(module).update(before)


def coverage(cases, files):
    """By file and line, the cases that run it. Line 0 stands for any line."""
    found = defaultdict(dict)
    for case in cases:

        def trace(frame, event, _, case=case):
            if frame.f_code.co_filename not in files:
                return None
            for line in (0, frame.f_lineno):
                found[frame.f_code.co_filename, line][case] = None
            return trace

        sys.settrace(trace)
        try:
            check_import(case)
        finally:
            sys.settrace(None)
    return found


def is_noticed(cases, *fault):
    try:
        with planted(*fault):
            for case in cases:
                signal.alarm(SECONDS_PER_CASE)
                check_import(case)
    except Exception:  # A hang or a crash fails a test as well.
        return True
    finally:
        signal.alarm(0)
    return False


def results(module, covered):
    """For each fault: a line that describes it, and whether a case failed."""
    tree = ast.parse(source := Path(module.__file__).read_text("utf-8"))
    for statement in tree.body:
        is_function = isinstance(statement, ast.FunctionDef)
        is_table = isinstance(statement, ast.Assign | ast.AnnAssign)
        for place in places(statement) if is_function or is_table else ():
            for variant in variants(place):
                lines = range(place.lineno, place.end_lineno + 1) if is_function else [0]
                cases = {case: None for line in lines for case in covered[module.__file__, line]}
                # A case that is named on the line is the likeliest to fail.
                text = source.splitlines()[place.lineno - 1]
                cases = sorted(cases, key=lambda case: f'"{case}'.partition("-")[0] not in text)
                old, new = (ast.unparse(x).partition("\n")[0][:70] for x in (place, variant))
                noticed = is_noticed(cases, module, tree, statement, place, variant)
                yield f"{Path(module.__file__).name}:{place.lineno}: {old}  ->  {new}", noticed


def main(package, *names):
    def time_out(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, time_out)
    warnings.simplefilter("ignore")
    cases = import_module(f"tests.importers.{package}.test_cases").CASES
    families = tuple(f"graphrun.importers.{package}.{folder}." for folder in ("ops", "layers"))
    modules = [import_module(f"graphrun.{name}") for name in names] or [
        module for name, module in sorted(sys.modules.items()) if name.startswith(families)
    ]
    covered, outcomes = coverage(cases, {module.__file__ for module in modules}), []
    for module in modules:
        for description, noticed in results(module, covered):
            outcomes.append(noticed)
            if not noticed:
                print(description, flush=True)
    print(f"The cases notice {sum(outcomes)} of {len(outcomes)} faults.")


if __name__ == "__main__":
    main(*sys.argv[1:])
