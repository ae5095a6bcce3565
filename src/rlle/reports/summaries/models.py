"""The summaries of `info`, `finetune`, `calibrate` and `export`."""

from rich.console import RenderableType
from rich.filesize import decimal

from rlle.core.kinds import Kind
from rlle.errors import listing
from rlle.reports import schema
from rlle.reports.summaries.layout import facts_grid, percent

_ADDED = {"held_out": "held out", "calibration": "calibration images"}
_FRAMED = {"crop": "cropped", "squash": "squashed", "pad": "padded"}
_WHOLE = 0.995


def model_summary(model: schema.ModelInfo) -> RenderableType:
    preprocessing, parameters, calibration = model["preprocessing"], model["parameters"], model["calibration"]
    height, width = preprocessing["size"]
    shrunk = f", shrunk to {preprocessing['resolution']} first" if "resolution" in preprocessing else ""
    resize, order = preprocessing["resize"], ", as BGR" if "bgr" in preprocessing else ""
    resized = f"a short side of {resize}" if isinstance(resize, int) else f"{resize[1]} x {resize[0]}"
    calibrated = "none, so no verdicts"
    if calibration:
        calibrated = f"{calibration['images']:,} images"
        if _kind(model).tells_classes_apart:
            sets = "with" if calibration["labelled"] else "without"
            calibrated += f", {sets} label sets, temperature {calibration['temperature']:.2f}"
    return facts_grid(
        [
            ("Checkpoint", f"{model['path']} (format {model['format']}, {model['written_by']})"),
            ("Id", model["id"]),
            *_model_facts(model),
            ("Parameters", f"{parameters['backbone']:,} in the backbone, {parameters['heads']:,} in the heads"),
            ("Input", f"{width} x {height}, mean {preprocessing['mean']}, std {preprocessing['std']}{order}"),
            ("Framing", f"{preprocessing['framing']}, resized to {resized}, {preprocessing['interpolation']}{shrunk}"),
            ("Novelty", model["novelty"]),
            ("Calibration", calibrated),
            *_features_fact(model),
            *(("" if number else "History", _step(step)) for number, step in enumerate(model["history"])),
        ]
    )


def finetune_summary(report: schema.CalibrateReport) -> RenderableType:
    held, targets = report["calibration"], report["targets"]
    quality = f"{held['n']:,} images"
    if held["accuracy"] is not None:
        quality += f": accuracy {percent(held['accuracy'])}, NLL {held['nll']:.3f}, ECE {held['ece']:.3f}"
    threshold = held["novelty_threshold"]
    rule = "none: too few held-out images" if threshold is None else f"novelty above {threshold:.3g}"
    errors = "" if held["ok_error"] is None else f", and {percent(held['ok_error'])} of those are wrong"
    return facts_grid(
        [
            *_model_facts(report["model"]),
            *_framing_fact(report),
            ("Novelty", report["model"]["novelty"]),
            ("Out of fold" if (report["model"]["calibration"] or {}).get("out_of_fold") else "Held out", quality),
            ("Automated", f"{percent(held['ok_share'])} of them are ok{errors}"),
            ("Unknown", f"{rule}, at a false-alarm rate of {100 * targets['false_alarm']:g}%"),
            ("Saved", f"{report['model']['path']}, id {report['model']['id']}, after {report['seconds']:.0f} s"),
        ]
    )


def export_summary(report: schema.ExportReport) -> RenderableType:
    differences = report["largest_differences"]
    if not differences:
        return facts_grid([("Saved", f"{report['path']}, {report['bytes'] / 1e6:.1f} MB, without the table of images")])
    return facts_grid(
        [
            ("Saved", f"{report['path']}, {report['bytes'] / 1e6:.1f} MB"),
            ("Outputs", ", ".join(differences)),
            ("Checked", f"ONNX Runtime is within {max(differences.values()):.1g} of PyTorch"),
        ]
    )


def _kind(model: schema.ModelInfo) -> Kind:
    return Kind.of(len(model["classes"]), keeps_layer=model["keeps_layer"])


def _framing_fact(report: schema.CalibrateReport) -> list[tuple[str, str]]:
    share = report.get("share_seen")
    if not isinstance(share, float):  # `calibrate` does not measure it.
        return []
    preprocessing = report["model"]["preprocessing"]
    height, width = preprocessing["size"]
    seen = "all of each picture" if share >= _WHOLE else f"the middle {share:.0%} of a typical picture"
    facts = [("Framing", f"{_FRAMED[preprocessing['framing']]} to {width} x {height}, from {seen}")]
    patch = report.get("patch_pixels")
    if isinstance(patch, list):
        advice = "A much smaller fault may pass; a larger --image-size makes the patches smaller"
        facts.append(("A patch", f"{patch[0]} x {patch[1]} pixels of a typical picture. {advice}"))
    return facts


def _features_fact(model: schema.ModelInfo) -> list[tuple[str, str]]:
    size = model["feature_bytes"]
    return [("Features", f"{decimal(size)}, of the model's images, for teach and review")] if size else []


def _step(step: schema.Step) -> str:
    added = [f"{count:,} {_ADDED.get(kind, kind)}" for kind, count in step["added"].items() if count]
    if step["new_classes"]:
        added.append(f"the classes {listing(step['new_classes'], 10)}")
    parent = f" of {step['parent']}" if step["parent"] else ""
    return f"{step['command']}{parent}: {', '.join(added)}"


def _model_facts(model: schema.ModelInfo) -> list[tuple[str, str]]:
    backbone, training = model["backbone"], model["training"]
    asked = "" if backbone["loaded"].endswith(backbone["requested"]) else f" (for {backbone['requested']})"
    asked += f", revision {backbone['revision']}" if backbone["revision"] else ""
    kept = "; labels come from the network's own last layer" if _kind(model) is Kind.KEPT else ""
    facts = [
        ("Backbone", backbone["loaded"] + asked + (f", {model['members']} members" if model["members"] > 1 else "")),
        ("Classes", f"{len(model['classes']):,}: {listing(model['classes'], 10)}"),
    ]
    if not training:
        return [*facts, ("Heads", f"{model['heads']}, not trained by rlle{kept}")]
    settings = training["settings"]
    heads_matter = _kind(model).tells_classes_apart
    if heads_matter:
        facts.append(("Heads", f"{model['heads']}, by {settings['method']} in {settings['mode']} mode{kept}"))
    facts.append(("Trained on", f"{training['images']:,} images from {training['data']}"))
    if training["taught"] or training["unknown"]:
        facts.append(("Taught", f"{training['taught']:,} of those images, and {training['unknown']:,} unknowns"))
    if training["strays"]:
        facts.append(("Strays", f"{training['strays']:,} of the images, set aside"))
    if training["corrected"]:
        facts.append(("Corrected", f"{training['corrected']:,} of the labels"))
    if training["repulsion"] and heads_matter:
        facts.append(("Repulsion", ", ".join(f"{name} ({count:,})" for name, count in training["repulsion"].items())))
    return facts
