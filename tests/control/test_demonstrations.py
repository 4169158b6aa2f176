"""Demonstrations from LeRobot data sets and `.npz` files. Every pixel and number says which step it belongs to."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from random import Random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from control.lerobot_sets import write_data_set, write_video
from toys import toy

import sapwood
from sapwood.config.control import ControlConfig
from sapwood.control.demonstrations import lerobot, source
from sapwood.control.demonstrations.fingerprint import demonstrations_digest
from sapwood.control.envs.spaces import INSTRUCTION_BYTES, Spaces, decode_instructions
from sapwood.core.records import derive_seed

FRAME = (16, 24, 3)
SEEN = {"state": (3,), "images.image": FRAME, "images.wrist_image": FRAME, "instruction": (INSTRUCTION_BYTES,)}
TOP, WRIST = "observation.images.image", "observation.images.wrist_image"
DATA, VIDEO = "data/chunk-000/file-001.parquet", f"videos/{WRIST}/chunk-000/file-001.mp4"


def episode(number, length, task):
    steps = np.arange(length)
    colours = np.stack([steps * 0 + 40 + 60 * number, 30 + 25 * steps, steps * 0 + 200], 1).astype(np.uint8)
    frames = np.tile(colours[:, None, None], (1, *FRAME[:2], 1))
    state = np.stack([steps * 0 + number, steps, -steps], 1).astype(np.float32)
    return {"observation.state": state, "action": state[:, :2] / 10, TOP: frames, WRIST: 255 - frames, "task": task}


EPISODES = [episode(0, 7, "open the drawer"), episode(1, 6, "öffne die Tür"), episode(2, 3, "open the drawer")]


def read(path, seen=SEEN, **columns):
    config = ControlConfig(demonstrations=path, demonstration_columns=columns)
    return source.stored_episodes(config, Spaces(seen, (-1, -1), (1, 1)))


def renamed(names):
    return [{names.get(name, name): x for name, x in episode.items()} for episode in EPISODES]


def assert_holds_the_episodes(found, wrist_error=0):
    assert len(found) == len(EPISODES)
    for arrays, expected in zip(found, EPISODES, strict=True):
        np.testing.assert_array_equal(arrays["state"], expected["observation.state"], strict=True)
        np.testing.assert_array_equal(arrays["action"], expected["action"], strict=True)
        np.testing.assert_array_equal(arrays["images.image"], expected[TOP], strict=True)
        np.testing.assert_allclose(arrays["images.wrist_image"].astype(int), expected[WRIST], atol=wrist_error)
        assert decode_instructions(arrays["instruction"]) == [expected["task"]] * len(expected["action"])


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_data_set(tmp_path_factory.mktemp("original"), EPISODES, videos=[WRIST])


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "set")


@pytest.mark.parametrize("version", ["v3.0", "v2.1"])
def test_images_videos_and_tasks_reach_their_steps(tmp_path, version, caplog):
    assert_holds_the_episodes(read(write_data_set(tmp_path, EPISODES, videos=[WRIST], version=version)), wrist_error=5)
    assert not caplog.records


def test_episodes_are_found_whatever_the_row_groups_and_list_types(folder):
    file = folder / "data/chunk-000/file-000.parquet"
    table = pq.read_table(file)
    table = table.set_column(0, "observation.state", table[0].cast(pa.large_list(pa.float64())))
    pq.write_table(table, file, row_group_size=5)
    file.with_name("._file-000.parquet").write_bytes(b"from macOS")
    pq.write_table(
        pq.read_table(folder / "meta/tasks.parquet").rename_columns({"task": "__index_level_0__"}),
        folder / "meta/tasks.parquet",
    )
    assert_holds_the_episodes(read(folder), wrist_error=5)


@pytest.mark.parametrize(
    "names",
    [
        {WRIST: "observation.images.image2"},
        {TOP: "image", WRIST: "wrist_image", "observation.state": "state", "action": "actions"},
    ],
)
def test_columns_are_matched_by_name_or_as_the_last_one_left(tmp_path, names):
    assert_holds_the_episodes(read(write_data_set(tmp_path, renamed(names))))


def test_cameras_that_could_go_either_way_must_be_named(tmp_path):
    write_data_set(tmp_path, renamed({TOP: "observation.images.b", WRIST: "observation.images.a"}))
    with pytest.raises(sapwood.InputError, match=r"images\.a'\] with control.demonstration_columns: \{image: COLUMN"):
        read(tmp_path)
    with pytest.raises(sapwood.InputError, match=r"no part wrist_imag\. Did you mean wrist_image"):
        read(tmp_path, wrist_imag="observation.images.a")
    with pytest.raises(sapwood.InputError, match="no column action for image"):
        read(tmp_path, image="action")
    assert_holds_the_episodes(read(tmp_path, image="observation.images.b"))


def test_what_is_resized_clipped_or_unused_is_reported(tmp_path, caplog):
    frames = np.zeros((2, 2, 4, 3), np.uint8)
    frames[:, 0, :2] = 200
    shown = {TOP: frames, WRIST: frames, "action": [[0, 90.0], [0, 1]], "next.reward": [0.0, 1.0]}
    found = read(write_data_set(tmp_path, [shown | {"task": "a"}, shown | {"task": "b"}]), {"image": (1, 2, 1)})
    assert found[0]["image"].tolist() == [[[[100], [0]]]] * 2
    assert f"{TOP} is resized from (2, 4, 3) to (1, 2, 1)" in caplog.text
    assert "2 of 4 actions are outside" in caplog.text
    assert f"no such part: {WRIST}, next.reward, the text of 2 tasks" in caplog.text


def changed(name, values, file=DATA):
    def change(folder):
        table = pq.read_table(folder / file)
        table = table.drop_columns(name)
        pq.write_table(table if values is None else table.append_column(name, pa.array(values)), folder / file)

    return change


def with_info(**fields):
    def change(folder):
        file = folder / "meta/info.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | fields))

    return change


def replaced(file, content):
    return lambda folder: (folder / file).unlink() if content is None else (folder / file).write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (replaced("meta/info.json", None), "not a LeRobot data set"),
        (replaced("meta/info.json", b"{"), r"can't read .*info.json"),
        (with_info(codebase_version="v1.6"), "format v1.6, and only v2.0, v2.1, v3.0"),
        (with_info(fps=0), "info.json: fps"),
        (with_info(total_episodes=4), "counts 4 episodes, and meta/episodes lists 3"),
        (with_info(video_path=None), "can't fill in the video_path"),
        (replaced("meta/tasks.parquet", None), "tasks.parquet: No such file.*download"),
        (changed("length", None, "meta/episodes/chunk-000/file-000.parquet"), "has no 'length'"),
        (replaced(DATA, None), "lacks 1 of the 3 episodes, beginning with episode 2"),
        (replaced(DATA, b"PAR1 cut short"), r"can't read .*file-001.parquet"),
        (replaced(DATA, b"version https://git-lfs.github.com/spec/v1"), "Git LFS pointer"),
        (replaced(VIDEO, None), "file-001.mp4: No such file"),
        (replaced(VIDEO, b"#EXTM3U\n"), r"can't decode .*file-001.mp4"),
        (lambda folder: write_video(folder / VIDEO, EPISODES[2][WRIST][:2], 10), "ends before 0.200 s"),
        (lambda folder: write_video(folder / VIDEO, EPISODES[2][WRIST], 5), "no frame at 0.100 s"),
        (changed("action", None), "has no column action"),
        (changed("action", [[0.0] * 3] * 3), r"action must have the shape \(3, 2\)"),
        (changed("action", [[0.0] * 2, [0.0], [0.0] * 3]), "rows of action differ in length"),
        (changed("action", [[0, 0], [0, np.inf], [0, 0]]), "finite numbers, and row 1"),
        (changed("action", [[0, 0], None, [0, 0]]), "action has empty cells"),
        (changed("task_index", [0, 5, 0]), "task_index 5"),
        (changed("episode_index", [1] * 3), "episode 1 is in two places"),
        (changed("episode_index", [2, 2, 3]), "2 steps of episode 2, and meta/episodes says 3"),
        (changed("episode_index", [3] * 3), "holds episode 3"),
        (changed("frame_index", [0, 2, 1]), "not in the order"),
        (changed(TOP, [{"bytes": b"PNG?", "path": ""}] * 3), "image of episode 2 has a damaged image at step 0"),
        (changed(TOP, [{"bytes": None, "path": "a.png"}] * 3), "no embedded image"),
    ],
)
def test_a_broken_or_partial_data_set_is_refused_with_its_cause(folder, damage, message):
    damage(folder)
    with pytest.raises(sapwood.InputError, match=message):
        read(folder)


def test_a_folder_above_or_below_a_data_set_points_to_it(folder):
    for near in (folder.parent, folder / "data"):
        with pytest.raises(sapwood.InputError, match=f"Did you mean {folder}"):
            read(near)


def test_the_fingerprint_follows_the_data_and_reads_no_video(folder, original):
    (folder / "README.md").write_text("notes")
    (folder / VIDEO).write_bytes(bytes((folder / VIDEO).stat().st_size))
    assert demonstrations_digest(folder) == demonstrations_digest(original)
    (folder / VIDEO).write_bytes(b"shorter")
    assert demonstrations_digest(folder) != demonstrations_digest(original)


def test_an_npz_file_has_several_cameras_and_instructions(tmp_path):
    names = {"state": "observation.state", "actions": "action", "images.image": TOP, "images.wrist_image": WRIST}
    arrays = {name: np.concatenate([episode[column] for episode in EPISODES]) for name, column in names.items()}
    arrays["episode"] = arrays["state"][:, 0]
    file, tasks = tmp_path / "shown.npz", [EPISODES[int(number)]["task"] for number in arrays["episode"]]
    np.savez(file, **arrays, instruction=tasks)
    assert_holds_the_episodes(read(file))
    np.savez(file, **arrays, instruction="öffne".encode())
    assert decode_instructions(read(file)[2]["instruction"]) == ["öffne"] * 3
    for changes, message in ({}, "no array instruction"), ({"instruction": tasks[1:]}, "one for each of 16 steps"):
        np.savez(file, **arrays, **changes)
        with pytest.raises(sapwood.InputError, match=message):
            read(file)


def test_an_npz_files_actions_win_over_an_array_called_action(tmp_path):
    arrays = {"episode": [0], "state": [[0, 0, 0]], "actions": [[1, 1]], "action": [[0, 0]]}
    np.savez(file := tmp_path / "shown.npz", **arrays)
    assert read(file, {"state": (3,)})[0]["action"].tolist() == [[1, 1]]
    assert read(file, {"state": (3,)}, action="action")[0]["action"].tolist() == [[0, 0]]


def test_a_set_stays_in_memory_only_if_all_its_bytes_are_under_the_limit(original, monkeypatch):
    size = sum(part.nbytes for episode in read(original) for part in episode.values())
    for limit, is_kept in (size + 1, True), (size, False):
        monkeypatch.setattr(source, "MAX_KEPT_BYTES", limit)
        assert isinstance(read(original), list) == is_kept


def shown_bits(count):
    """Episodes for the toy `Match`, which pays for naming the bit that it shows."""
    bits = np.arange(10) % 2
    return [{"observation.state": 900.0 + bits, "action": 5 + bits, "task": "name the bit"}] * count


def test_a_step_reads_only_its_own_episodes_of_a_large_set(config_of, batches, tmp_path, monkeypatch):
    reads, plain = [], lerobot.LeRobotEpisodes.__getitem__
    monkeypatch.setattr(source, "MAX_KEPT_BYTES", 0)
    monkeypatch.setattr(lerobot.LeRobotEpisodes, "__getitem__", lambda self, n: reads.append(n) or plain(self, n))
    config = config_of(f"control.demonstrations={write_data_set(tmp_path / 'set', shown_bits(9))}", env=toy("Match"))
    (episodes,) = batches(config)
    drawn = Random(derive_seed(config.seed, 1, 0)).sample(range(9), 2)
    assert [episode.task for episode in episodes] == drawn
    assert sorted(reads[1:]) == sorted(drawn)


def test_a_policy_is_cloned_from_a_data_set_and_a_resume_notices_another(config_of, tmp_path):
    shown = f"control.demonstrations={write_data_set(tmp_path / 'set', shown_bits(3))}"
    run = sapwood.train(config_of(shown, "loop.learning_rate=0.02", "loop.epochs=5", env=toy("Match")))
    assert run.evaluations()[-1]["success"] == 1
    write_data_set(tmp_path / "set", shown_bits(4))
    with pytest.raises(sapwood.InputError, match="have changed since this run began"):
        sapwood.resume(run.folder, ["loop.iterations=3"])


def test_columns_without_demonstrations_are_refused(config_of):
    with pytest.raises(sapwood.InputError, match="demonstration_columns would be ignored"):
        config_of("control.demonstration_columns.state=joints")


@pytest.mark.slow
def test_lerobot_and_sapwood_read_the_same_from_sets_that_either_wrote(tmp_path, original):
    if not (python := os.environ.get("SAPWOOD_TEST_LEROBOT_PYTHON")):
        pytest.skip("set SAPWOOD_TEST_LEROBOT_PYTHON to an interpreter that has lerobot")
    shutil.copytree(original, tmp_path / "ours")
    script = Path(__file__).with_name("lerobot_sets_reference.py")
    subprocess.run([python, script, tmp_path], check=True, env=os.environ | {"HF_HOME": str(tmp_path / "cache")})
    for name in ("ours", "images", "videos", "split"):
        expected = np.load(tmp_path / f"{name}.npz")
        found = read(
            tmp_path / name, SEEN | dict.fromkeys(("images.image", "images.wrist_image"), expected[TOP].shape[1:])
        )
        joined = {part: np.concatenate([episode[part] for episode in found]) for part in found[0]}
        assert [len(episode["action"]) for episode in found] == np.bincount(expected["episode_index"]).tolist()
        assert decode_instructions(joined["instruction"]) == expected["task"].tolist()
        parts = {"state": "observation.state", "action": "action", "images.image": TOP, "images.wrist_image": WRIST}
        for part, column in parts.items():
            np.testing.assert_array_equal(joined[part], expected[column], err_msg=f"{name}: {part}")
