import numpy as np
import pytest

from cvgl_ray.data.dataset import Collection
from cvgl_ray.data.tables import read_cameras, read_pairs, read_positions
from cvgl_ray.errors import InputError


def collection(folder, *names):
    return Collection([f"/data/{folder}/{name}" for name in names], list(names))


QUERIES = collection("queries", "day 1/a.JPG", "Zu\u0308rich, 東.jpg", "both.png")
REFERENCES = collection("references", "t0.png", "t1.png", "both.png")


@pytest.fixture
def table(tmp_path):
    def write(text):
        (tmp_path / "table.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        return str(tmp_path / "table.csv")

    return write


@pytest.mark.parametrize(
    "text",
    [
        'query,reference\nday 1/a.JPG,t1.png\n"Zürich, 東.jpg",t0.png',
        "\ufeffQuery;Reference\r\nday 1\\a.JPG;t1.png\r\n;\r\n\r\nZürich, 東.jpg;t0.png\r\n",
        "Flight 3, pairs\t\t\n\nREFERENCE \tnote\t query\nt0.png\t\tZürich, 東.jpg\nt1.png\tok\t./day\xa01/a.JPG\n",
        'query,reference,note\na.JPG,t1.png,"two lines,\nsee also, a.JPG"\n"Zürich, 東.jpg",t0.png',
        'sep=;\rquery;reference\r"day 1/a.jpg"; t1.png;;\rquery;reference\rZürich, 東.jpg;t0.png\ra.JPG;t1.png\r',
        "query;reference\nqueries/day 1/a.JPG;/data/references/t1.png\n# checked\nZürich, 東.jpg;references/t0.png\n",
    ],
)
def test_spreadsheet_forms_give_the_same_pairs(table, text):
    assert read_pairs(table(text), QUERIES, REFERENCES).tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("query,reference\n\nboth.png,t2.png\n", r"line 3: there is no reference image 't2.png'.*nearest is 't\d.png'"),
        ("query,reference\nt0.png,both.png\n", "line 2: there is no query image 't0.png'"),
        ("query,reference\nboth.png,\n", "line 2 names no reference"),
        ("query,reference\nZürich, 東.jpg,t0.png\n", "line 2 has more cells"),
        ("both.png,t0.png\n", "no header row with the columns query, reference; it starts 'both.png,t0.png'"),
        ("query,reference,Query\n", "two columns mean 'query'"),
        ("query,reference\n", "no rows"),
        ('query,reference,note\nboth.png,t0.png,"blurry\na.JPG,t1.png,\n', "line 2: a quote is left open"),
        ('query;reference;note\nboth.png;t0.png;"\na.JPG;t1.png;"\n', "line 2: a quote is left open"),
        ("", "it is empty"),
        ("query,reference\nZürich.jpg,t0.png\n".encode("cp1252"), "line 2.*CSV UTF-8"),
        ("query,reference\nboth.png,t0.png\n".encode("utf-16"), "CSV UTF-8"),
    ],
)
def test_a_faulty_table_of_pairs_is_explained(table, text, message):
    with pytest.raises(InputError, match=message):
        read_pairs(table(text), QUERIES, REFERENCES)


@pytest.mark.parametrize(
    "text",
    [
        "file,lat,lon\nt1.png,47.5,-8.25\nt0.png,,\n",
        "Longitude (deg);Latitude (deg);File name\n\u22128,25;+47,5;t1.png\n",
        'file,lat,lon\nt1.png,"47,5",-8.25E+00\nt1.png,47.50,-8.250\nt0.png,NaN,#N/A\n',
        "file;lat;lon\nt1.png;47.5° N;W8.25\n",
        "file;lat;lon\nt1.png;47°30'N;8° 15' 0''W\n",
    ],
)
def test_spreadsheet_forms_give_the_same_positions(table, text):
    of_queries, of_references = read_positions(table(text), QUERIES, REFERENCES)
    assert of_queries is None
    np.testing.assert_array_equal(of_references, [(np.nan, np.nan), (47.5, -8.25), (np.nan, np.nan)])


def test_a_folder_tells_namesakes_apart(table):
    path = table("file,lat,lon\nqueries/both.png,1,2\nreferences/both.png,3,4\n")
    assert [found[2].tolist() for found in read_positions(path, QUERIES, REFERENCES)] == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("both.png,1,2", "could be /data/queries/both.png or /data/references/both.png"),
        ("t0.png,120.3,30.3", "'120.3' is not a latitude.*swapped"),
        ("t0.png,30E,30N", "'30E' is not a latitude"),
        ("t0.png,-30S,8", "'-30S' is not a latitude"),
        ("t0.png,nan,8", "'nan' is not a latitude"),
        ("t0.png,47,", "'' is not a longitude"),
        ("t0.png,47,5,8,25", "more cells"),
        ("t0.png,1,2\nt0.png,1,3", "line 3: 't0.png' has another position"),
    ],
)
def test_a_faulty_position_is_explained(table, rows, message):
    with pytest.raises(InputError, match=message):
        read_positions(table(f"file,lat,lon\n{rows}\n"), QUERIES, REFERENCES)


@pytest.mark.parametrize(
    ("row", "width_m"),
    [("47.5;8.25;80.125", 80.125), ("47,5;8,25;80,125", 80.125), ("47.5;8.25;80,5", 80.5), ("47;8;1\xa0200 m", 1200)],
)
def test_a_width_takes_the_decimal_mark_of_its_row(table, row, width_m):
    _, widths_m = read_cameras(table(f"file;lat;lon;width_m\na.JPG;{row}\n"), QUERIES, REFERENCES)
    assert widths_m[0] == width_m


@pytest.mark.parametrize(("row", "readings"), [("47.5;8.25;1,200", "1200 or 1.200"), ("47,5;8;1.200", "1200 or 1,200")])
def test_a_width_that_may_group_thousands_is_refused(table, row, readings):
    with pytest.raises(InputError, match=f"line 2: the width_m .* could be {readings}"):
        read_cameras(table(f"file;lat;lon;width_m\na.JPG;{row}\n"), QUERIES, REFERENCES)


def test_a_table_of_both_views_serves_for_one_if_it_lists_all_of_that(table):
    rows, nothing = "file,lat,lon\nphoto.jpg,9,9\nt0.png,1,2\nt1.png,3,4\n", Collection([], [])
    assert read_positions(table(rows + "both.png,5,6"), nothing, REFERENCES)[1].tolist() == [[1, 2], [3, 4], [5, 6]]
    with pytest.raises(InputError, match="no reference image 'bath"):
        read_positions(table(rows + "bath.png,5,6"), nothing, REFERENCES)


@pytest.mark.parametrize("width", ["Width (m)", "width_m [m]"])
def test_units_in_brackets_are_read_and_an_empty_repeat_erases_nothing(table, width):
    path = table(f"file,lat,lon,Yaw (deg),{width}\na.JPG,1,2,90,50\na.JPG,1,2,,\n")
    assert [column[0] for column in read_cameras(path, QUERIES, REFERENCES)] == [90, 50]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("yaw,heading_deg\na.JPG,1,2,10,90", "two columns mean 'heading'"),
        ("Yaw (rad)\na.JPG,1,2,1.57", "headings in degrees"),
        ("Width [ft]\na.JPG,1,2,100", "widths in metres"),
        ("yaw\na.JPG,1,2,10\na.JPG,1,2,20", "line 3: 'a.JPG' has another heading"),
    ],
)
def test_an_unclear_camera_is_refused(table, text, message):
    with pytest.raises(InputError, match=message):
        read_cameras(table(f"file,lat,lon,{text}"), QUERIES, REFERENCES)
