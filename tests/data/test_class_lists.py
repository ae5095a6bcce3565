import pytest

from rlle.data.class_lists import parse_class_list
from rlle.errors import InputError


@pytest.mark.parametrize(
    "text",
    [
        "blue\ngreen, dark\nred",
        'blue\n"green, dark"\nred\n',
        '"blue"\n"green, dark"\n"red"\n',
        "blue;\n;\ngreen, dark;\nred;\n",
        "Our colours, 2024\n\nClass\nblue\ngreen, dark\nred",
        "Colours;\nID;Class name\n2;red\n0;blue\n1;green, dark",
        "blue\t1\ngreen, dark\t2\nred\t3",
    ],
)
def test_a_class_list_reads_alike_however_it_was_saved(text):
    assert parse_class_list(text, 3, "list") == ["blue", "green, dark", "red"]


def test_a_class_may_be_called_like_a_header_and_a_surplus_line_is_no_title():
    assert parse_class_list("label\nbottle", 2, "list") == ["label", "bottle"]
    with pytest.raises(InputError, match="lists 3 classes"):
        parse_class_list("cat\ndog\nfox", 2, "list")
