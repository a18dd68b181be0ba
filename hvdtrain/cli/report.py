"""`hvdtrain report RUN...`."""

from pathlib import Path

from hvdtrain.checkpoint.files import check_writable, replacing
from hvdtrain.cli.parser import Parser, typed
from hvdtrain.errors import InputError
from hvdtrain.trainer import values


def main(argv: list[str]) -> int:
    description = "Compare runs in a table, and on one HTML page that works offline."
    parser = Parser(prog="hvdtrain report", description=description)
    path = typed(values.path)
    parser.add_argument("runs", nargs="+", type=path, metavar="RUN", help="a run folder, finished or not")
    parser.add_argument(
        "-o",
        "--output",
        type=path,
        default="report.html",
        metavar="FILE",
        help="the HTML file to write (default: %(default)s)",
    )
    flags = parser.parse_args(argv)
    from hvdtrain.reporting.report import comparison, page
    from hvdtrain.reporting.report.history import read_history
    from hvdtrain.reporting.terminal import as_text

    runs, output = [read_history(name) for name in dict.fromkeys(flags.runs)], Path(flags.output)
    check_writable({"--output": flags.output})
    if output.is_file():
        with output.open(encoding="utf-8", errors="replace") as file:
            if (start := file.read(1000)) and page.SIGNATURE not in start:
                raise InputError(f"--output {output} holds something other than a report: give a new file")
    with replacing(output) as scratch:
        scratch.write_text(page.render(runs), encoding="utf-8", errors="replace")
    for rows in filter(None, [comparison.outcomes(runs), comparison.differences(runs)]):
        print(as_text(rows), end="\n\n")
    print(f"wrote {output}")
    return 0
