"""Reads a page without a browser."""

import json


def page_data(path):
    return json.loads(path.read_text(encoding="utf-8").partition('id="data">')[2].partition("</script>")[0])


def cells(data, table):
    return [row["cells"] for row in data["tables"][table]["rows"]]


def names_shown(data):
    """Of ops, modules, values and holders."""
    return {text for entry in (*data["ops"], *data["storages"], data["holders"]) for text in entry if type(text) is str}
