"""`graphrun batch`"""

from __future__ import annotations

import sys
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import click

from graphrun.cli.inputs import reading_options
from graphrun.cli.options import Loader, cut_option, engine_options, examples, output_option
from graphrun.cli.terminal import note, progress_bar, say
from graphrun.errors import GraphrunError, counted, printable, require

if TYPE_CHECKING:
    from graphrun.batch.folder import Batch
    from graphrun.batch.task import Pool, WorkerSetup
    from graphrun.model import Model


@click.command(
    epilog=examples(
        "graphrun batch model.onnx inputs/ results/",
        "graphrun batch model.onnx inputs/ results/ --workers 4 --output logits --format npy",
        "graphrun batch model.onnx inputs/ results/ --scheduler tcp://127.0.0.1:8786",
    )
)
@click.argument("path", metavar="MODEL")
@click.argument("source", metavar="INPUT_DIR", type=Path)
@click.argument("target", metavar="OUTPUT_DIR", type=Path)
@click.option(
    "--workers",
    type=click.IntRange(min=1),
    metavar="N",
    help="How many local processes to use. Default: one for each usable CPU, or fewer if "
    "--threads gives each several.",
)
@click.option(
    "--scheduler", metavar="ADDRESS", help="Run on this dask cluster, in place of local processes."
)
@click.option(
    "--format",
    "kind",
    type=click.Choice(
        ["npz", "safetensors", "json", "npy", "pb", "csv", "parquet"], case_sensitive=False
    ),
    help="The format of the results. npy and pb hold one output. "
    "Default: npz, or json if an output is not a tensor.",
)
@cut_option
@output_option
@reading_options
@engine_options
def command(
    path: str,
    source: Path,
    target: Path,
    workers: int | None,
    scheduler: str | None,
    kind: str | None,
    loader: Loader,
) -> None:
    """Run a model on each input file in a folder. A rerun skips what is done.

    --threads and the limits hold for each worker. By default, local workers share the CPUs equally,
    and a cluster's use one thread for each input.
    """
    from graphrun.batch.folder import first_input, open_batch
    from graphrun.batch.task import WorkerSetup
    from graphrun.formats.storage.termination import unwinding_on_termination

    if workers is not None and scheduler is not None:
        raise click.UsageError("Give --workers or --scheduler, not both.")
    model = loader.load(path, [str(first_input(source))])
    suffix = _result_suffix(model, kind)
    setup = WorkerSetup.of(model, loader.plugins)
    del model  # The workers load their own.
    with unwinding_on_termination(), open_batch(source, target, suffix) as batch:
        if scheduler is None:
            pool = _local_pool(setup, workers, loader.threads, batch.size)
        else:
            pool = _cluster_pool(setup, scheduler)
        outcomes = batch.run(pool, setup.fingerprint)
        with closing(outcomes), progress_bar(is_steady=True) as show:
            for done, _ in enumerate(outcomes, 1):
                show(f"{done:,} of {batch.size:,}", done / batch.size)
        _report(batch, target)
    if batch.counts["failed"]:
        raise GraphrunError(f"{batch.counts['failed']:,} of {batch.size:,} inputs failed.")


def _result_suffix(model: Model, kind: str | None) -> str:
    """Choose the results' format, and refuse one that would fail for every input."""
    from graphrun.formats.inputs.output_files import output_kind
    from graphrun.ir import TensorType

    all_tensors = all(isinstance(kind, TensorType | None) for kind in model.outputs.values())
    kind = kind or ("npz" if all_tensors else "json")
    require(
        all_tensors or kind in ("json", "pb", "csv", "parquet"),
        f"a .{kind} file holds only tensors. Use --format json, or pick values with --output.",
    )
    return output_kind(f"result.{kind}", len(model.outputs))


def _local_pool(setup: WorkerSetup, workers: int | None, threads: int | None, inputs: int) -> Pool:
    from graphrun.batch.local import LocalPool
    from graphrun.limits import usable_cpus

    cpus = usable_cpus()
    workers = min(workers or max(1, cpus // (threads or 1)), inputs)
    return LocalPool(setup, workers, threads or max(1, cpus // workers))


def _cluster_pool(setup: WorkerSetup, address: str) -> Pool:
    require(find_spec("distributed"), "--scheduler needs dask: pip install distributed")
    from graphrun.batch.cluster import ClusterPool

    pool = ClusterPool(setup, address)
    if not pool.threads:
        note(f"Waiting for a worker. Start one with: dask worker {address}")
    return pool


def _report(batch: Batch, target: Path) -> None:
    if batch.others:
        more = f" and {batch.others - 1:,} more" if batch.others > 1 else ""
        note(f"Skipped what is not an input: {batch.first_other!r}{more}.")
    if batch.orphans:
        results = counted(batch.orphans, "result")
        note(f"Moved {results} whose input is gone to {target / batch.ORPHANS}")
    done, skipped, failed = (batch.counts[key] for key in ("done", "skipped", "failed"))
    say(f"{done:,} done, {skipped:,} skipped, {failed:,} failed. Results are in {target}")
    sys.stdout.flush()
    for source, cause in batch.failures():
        note(f"{printable(str(source))}: {cause}")
