from binsum.support.text_table import format_table


def test_columns_align_and_cells_stay_text():
    long_name = "x" * 300
    lines = format_table([["Name", "LUTs"], ["[b]名前", "1,000"], [long_name, ""]])
    assert lines == [f"{'Name':300}   LUTs", f"{'[b]名前':298}  1,000", long_name]
