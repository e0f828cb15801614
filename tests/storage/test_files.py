import contextlib
import dataclasses
import gzip
import io
import itertools
import json
import os
import pickle
import zipfile

import jax
import numpy as np
import pandas as pd
import pytest

import gdajax as gda
from gdajax.storage import VERSION, schema
from tests.fixtures.generate import FOLDER, behaviour, queries
from tests.support import close, random_data

FIXTURES = sorted(FOLDER.glob("v*/*.npz"))
CURRENT = FOLDER / f"v{VERSION}"
CHANGED = (
    "A saved type has changed, and users hold files of the old one. Raise storage.VERSION, convert "
    "old nodes in schema.decode, and run python -m tests.fixtures.generate."
)


def assert_identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def header_of(path):
    with np.load(path) as archive:
        return json.loads(archive["gdajax"].tobytes())


def as_first_charged(content, log_joints):
    """The kept results charge a row off the subspace 10⁶, whatever the size of its departure."""
    if not isinstance(content, gda.Params) or content.kept_features.all():
        return log_joints
    rows = content.origin.centre(queries(content.num_features))
    penalties = np.repeat(content.gaussians.penalty(rows), content.num_classes)
    return log_joints + (penalties - 1e6 * (penalties > 0)) / 2


@pytest.fixture
def params():
    return gda.load(CURRENT / "params-named.npz")


@pytest.mark.slow
@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_kept_file_behaves_as_when_it_was_written_and_survives_a_round_trip(path, tmp_path):
    expected = json.loads((path.parent / "expected.json").read_text())[path.stem]
    with jax.enable_x64("float64" in path.stem):
        content = gda.load(path)
        close(as_first_charged(content, behaviour(content)), expected, 1e-4, rtol=1e-4)
        gda.save(tmp_path / "copy", content)
        assert_identical(gda.load(tmp_path / "copy"), content)
    if path.parent == CURRENT:
        assert header_of(tmp_path / "copy") == header_of(path), CHANGED


def test_a_model_saved_without_its_sample_gets_that_of_a_default_fit():
    for name in "params-named", "params-dropped", "params-diagonal", "params-batched":
        old, new = (gda.load(folder / f"{name}.npz") for folder in (FOLDER / "v1", CURRENT))
        close(old.sample, new.sample, 1e-5)
    assert not gda.load(FOLDER / "v1" / "posterior.npz").params.sample.any()


def test_models_and_estimators_pickled_by_the_first_release_still_work():
    with open(FOLDER / "v1" / "pickled.pkl", "rb") as file:
        x, y, expected, params, weighted, estimators = pickle.load(file)
    close(gda.predict_proba(params, x), expected["params"], 1e-5)
    close(gda.outliers.p_values(params, x), gda.outliers.p_values(gda.fit(x, y), x), 1e-5)
    assert not weighted.sample.any()  # Fractional weights hide the number of rows.
    for name, estimator in estimators.items():
        close(estimator.predict_proba(x), expected[name], 1e-5)
        gda.save(io.BytesIO(), estimator.model_)
    assert_identical(pickle.loads(pickle.dumps(gda.fit(x, y))), gda.fit(x, y))


@pytest.mark.parametrize("name", schema.TYPES)
def test_the_format_has_every_field_of_its_types(name):
    kind, parts, settings = schema.TYPES[name]
    fields = dataclasses.fields(kind)
    assert {field.name for field in fields} == {*parts.split(), *settings.split()}, CHANGED
    assert not any(f.metadata.get("static") and f.name in parts.split() for f in fields), CHANGED


def test_every_public_model_is_saved_and_every_type_has_a_fixture():
    def descendants(kind):
        return {kind}.union(*map(descendants, kind.__subclasses__()))

    public = {*gda.__all__, *gda.bayes.__all__, *gda.em.__all__} - {"Model"}
    models = {kind for kind in descendants(gda.Model) if kind.__name__ in public}
    assert models | {gda.Stats} == set(schema.WHOLE)
    headers = json.dumps([header_of(path) for path in CURRENT.glob("*.npz")])
    assert [name for name in schema.TYPES if f'"type": "{name}"' not in headers] == []


def test_names_and_the_digits_of_timestamps_come_back():
    x, y = random_data()
    frame = pd.DataFrame(x + [1.7e9, 0, 0, 0], columns=np.array([3, 1, 4, 5]))
    params, file = gda.fit(frame, y), io.BytesIO()
    gda.save(file, params)
    loaded = gda.load(io.BytesIO(file.getvalue()))
    assert_identical(loaded, params)
    close(gda.predict_proba(loaded, frame[[5, 4, 3, 1]]), gda.predict_proba(params, frame), 0)


def test_float64_is_narrowed_only_on_request_and_keeps_its_origin(tmp_path):
    (x, y), path = random_data(), tmp_path / "model.npz"
    x = np.c_[x[:, :2] + [1.7e9, 0], 3 * x[:, 1] + 0.1, np.full(len(x), 0.1)]
    with jax.enable_x64(True):
        params = gda.fit(x, y)
        expected = np.asarray(gda.log_joint(params, x))
        gda.save(path, params)
        assert gda.load(CURRENT / "student.npz", dtype="float64").df.dtype == np.float64
    with pytest.raises(ValueError, match="enable_x64.*dtype='float32'"):
        gda.load(path)
    with pytest.raises(ValueError, match="limited to float32"):
        gda.load(CURRENT / "student.npz", dtype="float64")
    narrowed = gda.load(path, dtype="float32")
    assert {leaf.dtype for leaf in jax.tree.leaves(narrowed)} == {np.dtype("float32")}
    close(gda.log_joint(narrowed, x), expected, 1e-3)


def test_narrowing_keeps_counts_and_refuses_what_float32_cannot_hold(tmp_path):
    (x, y), weights = random_data(), np.full(90, 2.0**24 + 1)
    with jax.enable_x64(True):
        for scale in 1, 1e-30, 1e30:
            gda.save(tmp_path / f"{scale}", gda.summarize(scale * x, y, weights=weights))
    parts = np.asarray(gda.load(tmp_path / "1", dtype="float32").count_parts, float)
    close(parts.sum(0), np.bincount(y, weights), 0)
    for scale in 1e-30, 1e30:
        with pytest.raises(ValueError, match="beyond the range of float32"):
            gda.load(tmp_path / f"{scale}", dtype="float32")


def test_a_cut_file_is_refused_and_a_changed_byte_never_changes_the_model(params):
    data = (CURRENT / "params-named.npz").read_bytes()
    for length in [*range(5), *range(5, len(data), 97), len(data) - 1]:
        with pytest.raises(gda.FormatError, match="truncated or damaged"):
            gda.load(io.BytesIO(data[:length]))
    refused = 0
    for at in range(0, len(data), 13):
        try:
            loaded = gda.load(io.BytesIO(data[:at] + bytes([data[at] ^ 0x11]) + data[at + 1 :]))
        except gda.FormatError:
            refused += 1
        else:
            assert_identical(loaded, params)  # The byte was a date or the like.
    assert refused > len(data) / 26


@pytest.mark.slow
def test_a_flipped_bit_in_a_header_never_changes_the_model():
    # zipfile reads ahead, so only a long entry is parsed before its checksum is compared.
    params, file = gda.from_moments(np.eye(2, 40), np.eye(40) + 1, shared=True), io.BytesIO()
    gda.save(file, params)
    data = file.getvalue()
    with zipfile.ZipFile(file) as archive:
        start = max(archive.infolist(), key=lambda entry: entry.file_size).header_offset
    header = range(start, data.index(b"\n", data.index(b"NUMPY", start)))
    for at, bit in itertools.product([*header, *range(len(data) - 100, len(data))], range(8)):
        changed = data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]
        with contextlib.suppress(gda.FormatError):
            assert_identical(gda.load(io.BytesIO(changed)), params)


def test_a_later_model_in_one_file_is_never_taken_for_the_first(params):
    file, second = io.BytesIO(), gda.load(CURRENT / "student.npz")
    gda.save(file, params)
    middle = file.tell()
    gda.save(file, second)
    with pytest.raises(gda.FormatError, match="more than one archive"):
        gda.load(io.BytesIO(file.getvalue()))
    file.seek(middle)
    assert_identical(gda.load(file), second)


def test_foreign_and_newer_files_are_refused(tmp_path):
    path = tmp_path / "file.npz"
    with np.load(CURRENT / "params-named.npz") as archive:
        arrays = dict(archive)
    header = arrays["gdajax"].tobytes()

    def edited(old, new):
        return {"gdajax": np.frombuffer(header.replace(old, new), np.uint8)}

    for content, message in [
        ({"a": np.ones(3)}, "gdajax.save did not write"),
        (arrays | edited(b'"version": %d' % VERSION, b'"version": 99'), "version 99.*Upgrade"),
        (arrays | edited(b"FullFactor", b"BandedFactor"), "BandedFactor"),
        (arrays | edited(b'"cause":', b'"reason":'), "has the fields"),
        (arrays | {"offsets": np.ones(3)}, "'offsets' is not as the header describes"),
        (arrays | {"offsets": np.array([None])}, "damaged"),
    ]:
        np.savez(path, **content)
        with pytest.raises(gda.FormatError, match=message):
            gda.load(path)
    path.write_text("a,b\n1,2\n")
    with pytest.raises(gda.FormatError, match="file.npz cannot be loaded: it is not an .npz"):
        gda.load(path)
    with pytest.raises(FileNotFoundError):
        gda.load(tmp_path / "absent.npz")


def test_a_repacked_file_loads_and_a_mangled_or_wrapped_one_is_refused(params):
    data = (CURRENT / "params-named.npz").read_bytes()
    repacked, wrapped = io.BytesIO(), io.BytesIO()
    with np.load(io.BytesIO(data)) as archive:
        swapped = {n: a.astype(a.dtype.newbyteorder(">"), order="F") for n, a in archive.items()}
    np.savez_compressed(repacked, **dict(reversed(swapped.items())))
    with pytest.raises(gda.FormatError, match="read from its end"):
        gda.load(repacked)
    assert_identical(gda.load(io.BytesIO(repacked.getvalue())), params)
    with zipfile.ZipFile(wrapped, "w") as archive:
        archive.writestr("model.npz", data)
    for content, message in [
        (data.replace(b"\n", b"\r\n"), "truncated or damaged"),
        (gzip.compress(data), "not an .npz"),
        (pickle.dumps([1.0]), "not an .npz"),
        (wrapped.getvalue(), "gdajax.save did not write"),
    ]:
        with pytest.raises(gda.FormatError, match=message):
            gda.load(io.BytesIO(content))
    for wrong in data, io.TextIOWrapper(io.BytesIO(data)):
        with pytest.raises(TypeError, match="seekable binary file"):
            gda.load(wrong)


def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(params, tmp_path, monkeypatch):
    path = tmp_path / "model.npz"
    gda.save(path, params)

    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        gda.save(path, gda.load(CURRENT / "student.npz"))
    assert list(tmp_path.iterdir()) == [path]
    assert_identical(gda.load(path), params)


def test_overwriting_keeps_links_and_permissions(params, tmp_path):
    path, link = tmp_path / "model.npz", tmp_path / "latest.npz"
    path.touch(0o640)
    link.symlink_to(path)
    gda.save(link, params)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert_identical(gda.load(path), params)


def test_what_cannot_be_saved_is_named(params, tmp_path):
    path = tmp_path / "model.npz"
    dated = dataclasses.replace(params.origin, names=tuple(pd.date_range("2020", periods=4)))
    with pytest.raises(TypeError, match="column name"):
        gda.save(path, dataclasses.replace(params, origin=dated))
    with pytest.raises(TypeError, match=r"\(model, info\)"):
        gda.save(path, (params, None))
    with pytest.raises(TypeError, match="path comes first"):
        gda.save(params, path)
    with pytest.raises(TypeError, match="inside jit"):
        jax.jit(lambda model: gda.save(path, model))(params)
    assert not list(tmp_path.iterdir())
