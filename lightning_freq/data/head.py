"""Which of a model's outputs each class of the data means."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from lightning_freq.data.classes import (
    BACKGROUND,
    Naming,
    as_wordnet_ids,
    canonical,
    class_name,
    folded,
    imagenet_classes,
    imagenet_descriptions,
    is_number,
)
from lightning_freq.data.config import DataConfig
from lightning_freq.data.image_set import ImageSet
from lightning_freq.data.tables import column_titles, plain_number, read_table, titled
from lightning_freq.errors import InputError, ask, quoted

_IMAGENET_OUTPUTS = 1000
_ORDERS = {
    "imagenet": "the outputs are ImageNet's classes, in the order of their WordNet ids",
    "numeric": "each class's number is its output",
    "text": "the outputs are these classes sorted as text, as by torchvision's ImageFolder",
}
_A_MAP = "a table with a row for each class, and its output as a number from 0 or a name"
_CLASS_TITLES = ("class", "classname", "folder", "label", "name")
_OUTPUT_TITLES = ("output", "target")


def label_with_outputs(
    images: ImageSet, head: Sequence[str] | None, outputs: int, config: DataConfig
) -> ImageSet:
    """The images with a model's outputs as their labels, and a name for each output as classes.

    `head` holds the names of the outputs, where the model has them.
    """
    head = output_names(head, outputs, config)
    found = Matching(images.naming, head, outputs, config).settle()
    of_data = dict(zip(found, images.classes, strict=True))
    return images.relabel(found, head or [of_data.get(one, str(one)) for one in range(outputs)])


def output_names(
    head: Sequence[str] | None, outputs: int, config: DataConfig
) -> tuple[str, ...] | None:
    """The model's own names for its outputs, or those that `data.class_order` declares."""
    if config.class_order != "imagenet":
        return tuple(as_wordnet_ids(head)) if head else None
    if outputs == _IMAGENET_OUTPUTS:
        return imagenet_classes()
    if outputs == _IMAGENET_OUTPUTS + 1:
        return (BACKGROUND, *imagenet_classes())
    raise InputError(
        f"data.class_order=imagenet, but the model has {outputs:,} outputs: expected 1,000, or "
        "1,001 with a background class first."
    )


def is_imagenet(head: Sequence[str] | None) -> bool:
    """Whether these are the names of ImageNet's outputs, with or without a background class."""
    return tuple(head or ()) in (imagenet_classes(), (BACKGROUND, *imagenet_classes()))


@dataclass(frozen=True)
class Matching:
    """Each way to find the output of every class. A way that does not fit raises `InputError`."""

    naming: Naming
    head: tuple[str, ...] | None
    outputs: int
    config: DataConfig

    @cached_property
    def classes(self) -> list[str]:
        return [class_name(name, self.config.first_label) for name in self.naming.written]

    def settle(self) -> list[int]:
        """The outputs by the first rule that applies. Where none does, the user is asked."""
        if found := self.declared() or self.by_name():
            return found
        stored = self.naming.stored_order
        if self.head and all(map(is_number, self.head)) and self.are_numbers:
            raise self.question(self.unmatched())
        if stored and not self.stores_its_numbers:
            if len(stored) == len(set(stored)) == self.outputs and self.names_confirm(stored):
                return _places(self.naming.written, stored)
            raise self.question(self.unmatched())
        if self.are_numbers:
            return self.numeric() if len(stored) == self.outputs else self._numbered()
        if self.head is None and len(self.classes) == self.outputs:
            return self.text()
        raise self.question(self.unmatched())

    def declared(self) -> list[int] | None:
        """By `data.class_map` or `data.class_order`, if one is given."""
        if self.config.class_map is not None:
            return self.mapped(Path(self.config.class_map).expanduser())
        if self.config.class_order is None:
            return None
        ways = {"imagenet": self.imagenet, "numeric": self.numeric, "text": self.text}
        return ways[self.config.class_order]()

    def by_name(self) -> list[int] | None:
        """If every class has the name of exactly one output."""
        # Outputs named from "1" on were not counted from `data.first_label`.
        names = self.classes if self._named("0") else self.naming.written
        found = [self._named(name) for name in names]
        return [one[0] for one in found] if all(len(one) == 1 for one in found) else None

    def numeric(self) -> list[int]:
        if self.are_numbers:
            return self._checked([int(name) for name in self.classes])
        stored = self.naming.stored_order
        if not stored or len(set(stored)) < len(stored):
            names = [name for name in self.classes if not is_number(name)]
            raise InputError(f"data.class_order=numeric, but class {quoted(names)} has no number.")
        return self._checked(_places(self.naming.written, stored))

    def text(self) -> list[int]:
        written = self.naming.written
        return self._checked(_places(written, sorted(self.naming.stored_order or written)))

    def imagenet(self) -> list[int]:
        if self.are_numbers:
            # Labels count ImageNet's own classes, which come after any background class.
            shift = self.outputs - _IMAGENET_OUTPUTS
            return self._checked([int(name) + shift for name in self.classes])
        if found := self.by_name():
            return found
        raise InputError(f"{self.unmatched()} Give data.class_map=FILE, {_A_MAP}.")

    def mapped(self, path: Path) -> list[int]:
        """A class without a row must have an output's name: a bare number says too little."""
        written = [canonical(name) for name in self.naming.written]
        targets = self._read_map(path, written)
        found = []
        for name in written:
            if name in targets:
                outputs = self._meant_by(targets[name])
            else:
                outputs = [] if is_number(name) else self._named(name)
            if len(outputs) == 1:
                found.append(outputs[0])
            elif name not in targets:
                missing = [one for one in written if one not in targets and not self._named(one)]
                raise InputError(f"{path} has no row for class {quoted(missing or [name])}.")
            else:
                fault = "fits several" if outputs else "is not among the"
                raise InputError(
                    f'{path} gives class "{name}" the output "{targets[name]}", which {fault} '
                    f"{self.outputs:,} outputs of the model: expected a number from 0 or, if the "
                    "outputs have names, one of those. data.class_order=imagenet gives them "
                    "ImageNet's."
                )
        return found

    @property
    def are_numbers(self) -> bool:
        return all(map(is_number, self.classes))

    @property
    def stores_its_numbers(self) -> bool:
        """Whether the stored order is just 0, 1, 2, …, counted from `data.first_label`."""
        first, stored = self.config.first_label, self.naming.stored_order
        return [canonical(name) for name in stored] == [str(first + n) for n in range(len(stored))]

    def names_contradict(self, order: Sequence[str]) -> bool:
        """Whether a name in this order is that of an output in another place."""
        found = map(self._named, order)
        return any(outputs and place not in outputs for place, outputs in enumerate(found))

    def names_confirm(self, order: Sequence[str]) -> bool:
        """Whether the outputs have no names, or are named like this order but for a few."""
        if self.head is None:
            return True
        known = sum(bool(self._named(name)) for name in order)
        return 2 * known >= len(order) and not self.names_contradict(order)

    def unmatched(self) -> str:
        """Why the names do not settle it, as a sentence."""
        if self.head is None:
            return (
                f"the model's {self.outputs:,} outputs have no names, so it is unknown which ones "
                f"the classes {quoted(self.classes)} mean."
            )
        if several := [name for name in self.classes if len(self._named(name)) > 1]:
            return f"class {quoted(several)} fits several outputs of the model."
        unknown = [name for name in self.classes if not self._named(name)]
        return f"class {quoted(unknown)} is not among the {self.outputs:,} outputs of the model."

    def question(self, problem: str) -> InputError:
        """The refusal, with each setting that fits these classes and what it would make of them."""
        options = {f"data.class_order={order}": (order, False) for order in _ORDERS}
        if self.are_numbers and not self.config.first_label and "0" not in self.classes:
            options["data.class_order=numeric data.first_label=1"] = ("numeric", True)
        choices = {}
        if self.naming.in_folders and len(self.classes) == 1:
            choices["data.labels=FILE"] = "the folder is not a class, and this file has the labels"
        for typed, (order, counts_from_1) in options.items():
            first_label = 1 if counts_from_1 else self.config.first_label
            config = replace(self.config, class_order=order, first_label=first_label)
            with suppress(InputError):
                head = output_names(self.head, self.outputs, config)
                found = Matching(self.naming, head, self.outputs, config).settle()
                example = f'"{self.naming.written[-1]}" is output {found[-1]}'
                choices[typed] = f"{_ORDERS[order]}, so {example}"
        return ask(problem, choices | {"data.class_map=FILE": _A_MAP})

    def _numbered(self) -> list[int]:
        """Each number as that output, unless the model may have counted in another way."""
        numbers = [int(name) for name in self.classes]
        if self.outputs == _IMAGENET_OUTPUTS + 1 and max(numbers) < _IMAGENET_OUTPUTS:
            if is_imagenet(self.head) and (0 in numbers or self.config.first_label):
                return self.imagenet()
            if self.head is None or is_imagenet(self.head):
                raise self.question(
                    "the model has 1,001 outputs, and it is unknown whether the labels count its "
                    "background class."
                )
        has_one_each = self.naming.in_folders and len(numbers) == self.outputs
        if has_one_each and not is_imagenet(self.head) and self.text() != numbers:
            raise self.question(
                "the class folders are numbers, and sorted as text they mean other outputs than "
                "as numbers. It is unknown in which way the model was trained."
            )
        return self.numeric()

    def _checked(self, found: list[int]) -> list[int]:
        pairs = zip(self.naming.written, found, strict=True)
        if beyond := [name for name, output in pairs if output >= self.outputs]:
            hint = " If labels count from 1, set data.first_label=1." if self.are_numbers else ""
            raise InputError(
                f"class {quoted(beyond)} is not among the {self.outputs:,} outputs of the model."
                f"{hint} Otherwise give data.class_map=FILE, {_A_MAP}."
            )
        return found

    def _named(self, name: str) -> list[int]:
        return self._outputs_by_name.get(folded(name), [])

    @cached_property
    def _outputs_by_name(self) -> dict[str, list[int]]:
        """The outputs that a name may mean: their own names, or else their ImageNet synonyms."""
        own, synonyms = defaultdict(list), defaultdict(list)
        for index, name in enumerate(self.head or ()):
            own[folded(name)].append(index)
            if text := imagenet_descriptions().get(name):
                for synonym in {folded(text), *map(folded, text.split(","))}:
                    synonyms[synonym].append(index)
        return {**synonyms, **own}

    def _meant_by(self, target: str) -> list[int]:
        """The outputs that a cell of a class map may mean."""
        if is_number(number := plain_number(target)):
            return [int(number)] if int(number) < self.outputs else []
        return self._named(target)

    def _read_map(self, path: Path, classes: Sequence[str]) -> dict[str, str]:
        """The columns are told by their titles, or else by what they hold."""
        table = read_table(path).map(canonical)
        header, titles = column_titles(table, _CLASS_TITLES + _OUTPUT_TITLES)
        # A DataFrame's row numbers come first, and have no title.
        if table.shape[1] > 2 and table.iloc[0].tolist().count("") == 1 and not table.iloc[0, 0]:
            table = table.iloc[:, 1:]
        table = table.loc[header + 1 :]
        others = [column for column in table if column not in titled(titles, _OUTPUT_TITLES)]
        held = {column: len(set(classes).intersection(table[column])) for column in others or table}
        best = [column for column in held if held[column] == max(held.values())]
        names = next((one for one in titled(titles, _CLASS_TITLES) if one in best), best[0])
        rows = table[table[names].isin(classes)]
        if len(repeated := rows.loc[rows[names].duplicated(), names]):
            raise InputError(f"{path} repeats class {quoted(repeated)}.")
        columns = [column for column in table if column != names]
        if len(columns) > 1:
            readable = [one for one in columns if all(map(self._meant_by, rows[one]))]
            columns = titled(titles, _OUTPUT_TITLES) or readable or columns
        meanings = {str([self._meant_by(cell) for cell in rows[column]]) for column in columns}
        if len(meanings) != 1:
            raise InputError(
                f"{path} has {table.shape[1]} columns, and it is unclear which holds the outputs. "
                'Give it a header with the titles "class" and "output".'
            )
        return dict(zip(rows[names], rows[columns[0]], strict=True))


def _places(names: Sequence[str], order: Sequence[str]) -> list[int]:
    place = {name: index for index, name in enumerate(order)}
    return [place[name] for name in names]
