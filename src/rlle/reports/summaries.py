"""Reports, condensed for a person to read."""

from collections.abc import Iterable

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from rlle.errors import listing
from rlle.reports.documents import Document
from rlle.reports.formats import printable


def model_summary(model: Document) -> RenderableType:
    preprocessing, parameters, calibration = model["preprocessing"], model["parameters"], model["calibration"]
    height, width = preprocessing["size"]
    calibrated = "none, so no verdicts"
    if calibration:
        kind = "labelled" if calibration["labelled"] else "unlabelled"
        calibrated = f"{calibration['images']:,} {kind} images, temperature {calibration['temperature']:.2f}"
    return _facts(
        [
            ("Checkpoint", f"{model['path']} (format {model['format']}, {model['written_by']})"),
            *_model_facts(model),
            ("Parameters", f"{parameters['backbone']:,} in the backbone, {parameters['heads']:,} in the heads"),
            ("Input", f"{width} x {height}, mean {preprocessing['mean']}, std {preprocessing['std']}"),
            ("Novelty", model["novelty"]),
            ("Calibration", calibrated),
        ]
    )


def finetune_summary(report: Document) -> RenderableType:
    held, targets = report["calibration"], report["targets"]
    quality = f"{held['n']:,} images"
    if held["accuracy"] is not None:
        quality += f": accuracy {_percent(held['accuracy'])}, NLL {held['nll']:.3f}, ECE {held['ece']:.3f}"
    threshold = held["novelty_threshold"]
    rule = "none: too few held-out images" if threshold is None else f"novelty above {threshold:.3g}"
    return _facts(
        [
            *_model_facts(report["model"]),
            ("Held out", quality),
            ("Unknown", f"{rule}, at a false-alarm rate of {targets['false_alarm']:.0%}"),
            ("Saved", f"{report['model']['path']}, after {report['seconds']:.0f} s"),
        ]
    )


def evaluation_summary(report: Document) -> RenderableType:
    known, targets = report["in_distribution"], report["targets"]
    facts = [("Images", f"{known['n']:,} from {known['source']}")]
    if known["accuracy"] is not None:
        facts += [("Accuracy", _percent(known["accuracy"])), ("NLL, ECE", f"{known['nll']:.3f}, {known['ece']:.3f}")]
    for title, key, target in (
        ("False alarms", "false_alarm_rate", "false_alarm"),
        ("Coverage", "coverage", "coverage"),
    ):
        if known[key] is not None:
            facts.append((title, f"{_percent(known[key])} (target {100 * targets[target]:g}%)"))
    if not report["ood"]:
        return _facts(facts)
    table = Table("OOD set", box=None, pad_edge=False)
    for title in ("images", "unknown", "AUROC: novelty", "epistemic", "total"):
        table.add_column(title, justify="right")
    for name, section in report["ood"].items():
        aurocs = [f"{scores['auroc']:.3f}" for scores in section["scores"].values()]
        unknown = _percent(section["verdicts"]["unknown"]) if section["verdicts"] else "-"
        table.add_row(Text(printable(name)), f"{section['n']:,}", unknown, *aurocs)
    return Group(_facts(facts), "", table)


def _model_facts(model: Document) -> list[tuple[str, str]]:
    backbone, training = model["backbone"], model["training"]
    asked = "" if backbone["loaded"].endswith(backbone["requested"]) else f" (for {backbone['requested']})"
    kept = "; labels come from the pretrained layer" if model["keeps_layer"] else ""
    facts = [
        ("Backbone", backbone["loaded"] + asked),
        ("Classes", f"{len(model['classes']):,}: {listing(model['classes'], 10)}"),
    ]
    if not training:
        return [*facts, ("Heads", f"{model['heads']}, not trained by rlle{kept}")]
    settings = training["settings"]
    facts += [
        ("Heads", f"{model['heads']}, by {settings['method']} in {settings['mode']} mode{kept}"),
        ("Trained on", f"{training['images']:,} images from {training['data']}"),
    ]
    if training["repulsion"]:
        facts.append(("Repulsion", ", ".join(f"{name} ({count:,})" for name, count in training["repulsion"].items())))
    return facts


def _facts(facts: Iterable[tuple[str, str]]) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for title, value in facts:
        grid.add_row(title, Text(printable(value)))
    return grid


def _percent(share: float) -> str:
    return f"{share:.1%}"
