"""The command line's arguments. The work is in `_commands`, which is slow to import."""

import argparse
import re
import signal
import sys
import warnings
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _data_types(text: str) -> str | dict[str, str]:
    return dict(pair.split("=") for pair in text.split(",")) if "=" in text else text


def _add_output_options(parser: argparse.ArgumentParser, default: Path | None) -> None:
    parser.add_argument(
        "--out", type=_path, default=default, required=default is None, help="the output folder"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace earlier output")
    parser.add_argument("--seed", type=int, default=0, help="default: 0")


def _add_analysis_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs",
        type=_path,
        nargs="+",
        metavar="INPUT",
        help=".h5ad, .h5mu, a zarr store, or a vendor's folder; several make a study",
    )
    _add_output_options(parser, default=None)
    parser.add_argument("--layer", help="the layer of counts (default: X)")
    parser.add_argument("--spatial-key", default="spatial", help="the coordinates in obsm")
    parser.add_argument("--sample-key", help="the obs column that names the sections")
    parser.add_argument("--table-key", help="the table of a SpatialData store")
    parser.add_argument("--exclude-genes", nargs="+", metavar="GENE", help="genes to leave out")
    parser.add_argument("--backed", action="store_true", help="leave the counts in the .h5ad file")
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
        "--batch-key", help="the obs column of the effect to remove; with several inputs, 'section'"
    )
    domains.add_argument(
        "--bin-size", type=float, help="in microns (default: 8 for Visium HD, 25 for Stereo-seq)"
    )
    domains.add_argument("--pool-size", type=int, help="spots to sum (default: measured)")
    domains.add_argument(
        "--modalities", nargs="+", help="of an .h5mu file (default: all), or rna protein"
    )
    domains.add_argument(
        "--smoothing",
        type=float,
        help="0 for thin layers, 10 for broad regions (default: measured)",
    )
    domains.add_argument("--method", choices=["consensus", "gmm", "mclust", "leiden"])
    domains.add_argument(
        "--data-type",
        type=_data_types,
        default="counts",
        help="counts, intensities or normalized; by modality as in atac=normalized,adt=intensities",
    )
    domains.add_argument(
        "--labels", type=_path, help="a .csv or .geojson file of marks to learn the domains from"
    )
    domains.add_argument("--names", type=_path, help="the file of names that a report downloads")
    domains.add_argument("--outlines", action="store_true", help="also write them, for QuPath")
    domains.add_argument(
        "--scale", type=float, default=1.0, help="the outlines' pixels in a unit of the coordinates"
    )
    domains.add_argument("--cell-type-key", help="an obs column of cell types to find niches in")
    domains.add_argument("--reference-key", help="an obs column of labels to compare with")

    genes = commands.add_parser("genes", help="find gene patterns with SpatialConvVAE")
    _add_analysis_options(genes)
    genes.add_argument("--n-modules", type=int, help="default: automatic")
    genes.add_argument(
        "--bin-size",
        type=float,
        help="the bins of Visium HD or Stereo-seq; else the side of the bins to sum cells in",
    )
    genes.add_argument("--modality", help="of an .h5mu file (default: rna)")
    genes.add_argument("--image-key", help="the H&E image in uns['spatial'], such as hires")
    return parser


def _in_our_terms(message: object, options: Iterable[str]) -> str:
    """The library names arguments as `sample_key=`; here they are flags."""
    pattern = rf"\b({'|'.join(options)})=(?=(\W?))"
    return "tissuevi: " + re.sub(
        pattern,
        lambda match: f"--{match[1].replace('_', '-')}{'' if match[2] in ('.', ' ') else ' '}",
        str(message),
    )


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. A user's mistake gives one message and exit status 1."""
    options = vars(_parser().parse_args(arguments))
    command = options.pop("command")
    # Being terminated, as by a job scheduler, cleans up like Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print("Loading PyTorch and scvi-tools...", flush=True)
    try:
        from . import _commands

        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(
                _in_our_terms(message, options), file=sys.stderr
            )
            getattr(_commands, command)(**options)
    except (ValueError, OSError, ImportError, FloatingPointError) as error:
        sys.exit(_in_our_terms(error, options))
    except KeyError as error:
        sys.exit(_in_our_terms(error.args[0], options))
    except KeyboardInterrupt:
        sys.exit(130)
