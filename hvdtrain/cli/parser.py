"""Argument parsing shared by all commands, and flags derived from settings dataclasses."""

import argparse
import difflib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from typing import Any, NoReturn, TypeVar

from hvdtrain.errors import InputError
from hvdtrain.trainer.settings import DECLARED, flag

T = TypeVar("T")


class Parser(argparse.ArgumentParser):
    """Accepts underscores in place of dashes, and raises `InputError` where argparse would exit."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{"allow_abbrev": False, **options})

    def parse_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        parsed, unknown = self.parse_known_args([_dashed(word) for word in args or ()], namespace)
        if unknown:
            name = next((word for word in unknown if word.startswith("-")), unknown[0]).partition("=")[0]
            self.error(f"unknown argument {name}{suggestion(name, self._option_string_actions)}")
        return parsed

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message.removeprefix('argument ')} (see `{self.prog} --help`)")

    def add_options(self, options: Any) -> None:
        """Add a flag for each field of a dataclass of settings. `options_from` reads them back into one."""
        self.add_settings({each.name: each.metadata for each in fields(options)}, vars(options()))

    def add_named(self, *names: str) -> None:
        """Add the flags of the training settings that have these names."""
        self.add_settings({name: DECLARED[name] for name in names}, {})

    def add_settings(self, declared: Mapping[str, Mapping[str, Any]], defaults: Mapping[str, Any]) -> None:
        """Add a flag for each setting. A flag that the user does not give is absent from the result."""
        group: Any = self
        for name, details in declared.items():
            if details["section"]:
                group = self.add_argument_group(details["section"])
            names = [flag(name), *filter(None, [details["short"]])]
            text, default = details["help"], defaults.get(name)
            text += f" (default: {default})" if default else ""
            options: dict[str, Any] = {"default": argparse.SUPPRESS, "help": text.replace("%", "%%")}
            if not details["metavar"]:
                options.update(action=argparse.BooleanOptionalAction)
            else:
                options.update(type=typed(details["parse"]), metavar=details["metavar"])
            if details["bare"]:
                options.update(nargs="?", const=details["parse"](details["bare"]))
            group.add_argument(*names, **options)


def given(flags: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Return those of the named settings that the user has given on the command line."""
    return {name: getattr(flags, name) for name in names if name in flags}


def options_from(flags: argparse.Namespace, options: Callable[..., T]) -> T:
    return options(**given(flags, vars(options())))


def typed(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Wrap a value parser so that argparse shows its error message, and not a generic one."""

    def convert(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{error}, got {text!r}") from None

    return convert


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=0.7)
    return f"; did you mean {close[0]}?" if close else ""


def _dashed(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word
