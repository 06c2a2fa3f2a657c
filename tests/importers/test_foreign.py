"""A file that cannot be imported is named for what it is, with the line that exports it."""

import io
import zipfile

import pytest

import graphrun


def archive(members):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as file:
        for name, text in members.items():
            file.writestr(name, text)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (archive({"model/data.pkl": ""}), r"state_dict.*torch\.export\.export\(model"),
        (b'<?xml version="1.0"?>\n<net name="m" version="11">', "an OpenVINO model"),
        (b'<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code>', "a web page"),
    ],
    ids=["pt", "openvino", "other xml"],
)
def test_the_content_tells_what_it_is(data, message):
    with pytest.raises(graphrun.GraphrunError, match=message):
        graphrun.load(data)
