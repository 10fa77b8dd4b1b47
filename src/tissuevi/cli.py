"""The command line's arguments. The work is in `_commands`, which is slow to import."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path


def _add_output_options(parser: argparse.ArgumentParser, default: Path | None) -> None:
    parser.add_argument(
        "--out", type=Path, default=default, required=default is None, help="the output folder"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace earlier output")
    parser.add_argument("--seed", type=int, default=0, help="default: 0")


def _add_analysis_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, help="an .h5ad file of raw counts")
    _add_output_options(parser, default=None)
    parser.add_argument("--layer", help="the layer of counts (default: X)")
    parser.add_argument("--spatial-key", default="spatial", help="the coordinates in obsm")
    parser.add_argument("--sample-key", help="the obs column that names the sections")
    parser.add_argument("--preset", choices=["default", "paper"], default="default")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tissuevi", description="Tissue domains and gene patterns in spatial transcriptomics."
    )
    parser.add_argument("--version", action="version", version=version("tissuevi"))
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help="run both models on synthetic tissue")
    _add_output_options(demo, default=Path("tissuevi-demo"))

    domains = commands.add_parser("domains", help="find tissue domains with GAAEST")
    _add_analysis_options(domains)
    domains.add_argument("--n-domains", type=int, help="default: chosen by stability")
    domains.add_argument(
        "--smoothing", type=int, help="0 for thin layers, 10 for broad regions (default: measured)"
    )
    domains.add_argument("--method", choices=["consensus", "gmm", "mclust", "leiden"])
    domains.add_argument(
        "--data-type", choices=["counts", "intensities", "normalized"], default="counts"
    )
    domains.add_argument("--reference-key", help="an obs column of labels to compare with")

    genes = commands.add_parser("genes", help="find gene patterns with SpatialConvVAE")
    _add_analysis_options(genes)
    genes.add_argument("--n-modules", type=int, help="default: automatic")
    genes.add_argument("--bin-size", type=float, help="sum cells in bins with this side")
    genes.add_argument("--image-key", help="the H&E image in uns['spatial'], such as hires")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. A user's mistake gives one message and exit status 1."""
    options = vars(_parser().parse_args(arguments))
    from tissuevi import _commands

    try:
        getattr(_commands, options.pop("command"))(**options)
    except (ValueError, OSError, ImportError, FloatingPointError) as error:
        sys.exit(f"tissuevi: {error}")
    except KeyError as error:
        sys.exit(f"tissuevi: {error.args[0]}")
    except KeyboardInterrupt:
        sys.exit(130)
