"""Benchmark msrnet_jax against PyTorch: every speed target or, with --config, one preset on the available device."""

import argparse
import json
import os
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.cases import Workload
from benchmarks.device import describe_machine
from benchmarks.runner import COMPILE_MODES, run_in_subprocess
from benchmarks.session import BenchmarkSession, Row
from benchmarks.targets import PIECES
from msrnet_jax.cli.huge_pages import restart_with_huge_pages
from msrnet_jax.config import resolve_config
from msrnet_jax.models.family import as_shape


def parse_arguments() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--pieces",
        nargs="+",
        choices=PIECES,
        default=list(PIECES),
        metavar="NAME",
        help=f"benchmarks to run (default: all): {', '.join(PIECES)}",
    )
    parser.add_argument("--data", type=Path, help="directory of real images and masks")
    parser.add_argument("--maps", type=Path, help="directory of saved predictions for the masks in --data")
    parser.add_argument("--json", type=Path, help="write the results to this file, updating it after each row")
    parser.add_argument("--cache", help="compilation cache directory (default: an empty temporary directory)")
    parser.add_argument(
        "--compile-modes", nargs="+", choices=COMPILE_MODES, default=[], help="torch.compile modes to try, in order"
    )
    parser.add_argument("--compile-seconds", type=float, default=240, help="total timeout of torch.compile's modes")
    parser.add_argument("--rehearse", action="store_true", help="smoke test: use a tiny model, on any device")
    group = parser.add_argument_group("benchmark one preset")
    group.add_argument("--config", help="preset name or config file")
    group.add_argument("--size", type=int, help="image size (default: the config's)")
    group.add_argument("--batch", type=int, help="batch size (default: the config's)")
    group.add_argument(
        "--kinds", nargs="+", choices=("train", "predict"), default=["train", "predict"], help="steps to time"
    )
    group.add_argument(
        "--against",
        nargs="+",
        choices=("eager", "autocast", "released", "tuned"),
        default=[],
        help="PyTorch baselines to compare with",
    )
    return parser.parse_args()


def benchmark_preset(session: BenchmarkSession, arguments: argparse.Namespace) -> Iterator[Row]:
    """Yield the rows for the preset in `--config`."""
    config = resolve_config(arguments.config)
    image_size = arguments.size or as_shape(config.image_size)[0]
    batch_size = arguments.batch or config.train.batch_size
    for kind in arguments.kinds:
        workload = Workload(kind, arguments.config, image_size, batch_size)
        timings = session.run_benchmark(workload, *arguments.against)
        yield from session.make_comparison_rows(workload, timings, [None] * len(arguments.against))


def run_pieces(session: BenchmarkSession, piece_names: list[str]) -> Iterator[Row]:
    """Yield the rows of each piece, skipping the pieces that require another platform."""
    for name in piece_names:
        platform = name.partition("-")[0]
        if platform in ("gpu", "cpu") and platform != session.machine["platform"] and not session.is_smoke_test:
            yield Row(f"{name}: requires JAX on a {platform.upper()}", None)
        else:
            yield from PIECES[name](session)


def print_row(row: Row) -> None:
    """Print `row` as one line of a fixed-width table."""
    value = "not measured" if row.value is None else f"{row.value:.4g} {row.unit}"
    target = f"{row.target[0]} {row.target[1]:.4g}" if row.target else ""
    print(f"{row.what:<52}{value:>14}  {target:<11}{row.verdict:<8}{row.detail}", flush=True)


def main() -> None:
    arguments = parse_arguments()
    restart_with_huge_pages()  # As the msrnet command does. The PyTorch processes inherit the setting.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The benchmark cases share one device.
    machine = run_in_subprocess(describe_machine)
    print(json.dumps(machine))
    with TemporaryDirectory() as temporary_directory:
        session = BenchmarkSession(
            machine=machine,
            cache_directory=arguments.cache or temporary_directory,
            data_directory=arguments.data,
            prediction_directory=arguments.maps,
            compile_modes=tuple(arguments.compile_modes),
            compile_timeout=arguments.compile_seconds,
            is_smoke_test=arguments.rehearse,
        )
        rows = benchmark_preset(session, arguments) if arguments.config else run_pieces(session, arguments.pieces)
        records = []
        for row in rows:
            print_row(row)
            records.append(row._asdict() | {"verdict": row.verdict})
            if arguments.json:
                report = {"machine": machine, "rehearsal": arguments.rehearse, "rows": records}
                arguments.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
