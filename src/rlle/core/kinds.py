"""The three kinds of model. Code that treats them differently asks here."""

from enum import Enum


class Kind(Enum):
    CLASSIFIER = "classifier"
    """Its heads learnt several classes from labels, and give the prediction."""
    ONE_CLASS = "one class"
    """It knows only what is normal. Its label is never wrong, and its heads can't disagree."""
    KEPT = "kept"
    """A network that keeps its predictions. They are its heads' targets, and no label changes them."""

    @classmethod
    def of(cls, classes: int, *, keeps_layer: bool = False) -> "Kind":
        if keeps_layer:
            return cls.KEPT
        return cls.ONE_CLASS if classes == 1 else cls.CLASSIFIER

    @property
    def tells_classes_apart(self) -> bool:
        """Whether accuracy, label sets and the uncertainty between classes mean anything."""
        return self is not Kind.ONE_CLASS

    @property
    def learns_labels(self) -> bool:
        """Whether the labels of its images decide its classes and its predictions."""
        return self is not Kind.KEPT
