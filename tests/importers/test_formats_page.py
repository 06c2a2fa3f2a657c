from tests.importers.formats_page import PAGE, page


def test_the_op_tables_are_up_to_date():
    assert PAGE.read_text("utf-8") == page(), "run `python -m tests.importers.formats_page`"
