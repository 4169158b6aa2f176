"""Writes LeRobot data sets with pyarrow and PyAV alone. A slow test has lerobot itself read them."""

import io
import json

import av
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

INDEXES = {"timestamp": "float32"} | dict.fromkeys(("frame_index", "episode_index", "index", "task_index"), "int64")
PATHS = {
    "v3.0": (
        "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    ),
    "v2.1": (
        "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    ),
}


def write_data_set(folder, episodes, *, fps=10, videos=(), version="v3.0", episodes_per_file=2):
    """Each episode is a dict of columns with a row for each step, and `task`. The columns in `videos` become MP4s."""
    tasks = list(dict.fromkeys(episode["task"] for episode in episodes))
    columns = {name: np.asarray(x) for name, x in episodes[0].items() if name != "task"}
    per_file, (data_path, video_path) = episodes_per_file if version == "v3.0" else 1, PATHS[version]
    listed, total = [], 0
    for number, first in enumerate(range(0, len(episodes), per_file)):
        place = {"chunk_index": 0, "file_index": number, "episode_chunk": 0, "episode_index": number}
        group, tables, earlier = episodes[first : first + per_file], [], 0
        for index, episode in enumerate(group, first):
            steps = np.arange(len(episode[next(iter(columns))]))
            indexes = (steps / fps).astype("float32"), steps, steps * 0 + index, steps + total
            indexes += (steps * 0 + tasks.index(episode["task"]),)
            cells = {name: _cells(np.asarray(episode[name])) for name in columns if name not in videos}
            tables.append(pa.table(cells | dict(zip(INDEXES, indexes, strict=True))))
            row = {"episode_index": index, "tasks": [episode["task"]], "length": len(steps)}
            if version == "v3.0":
                row |= {"dataset_from_index": total, "dataset_to_index": total + len(steps)}
                row |= {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0}
                for key in ("data", *(f"videos/{name}" for name in videos)):
                    row |= {f"{key}/chunk_index": 0, f"{key}/file_index": number}
                for name in videos:
                    row[f"videos/{name}/from_timestamp"] = earlier / fps
                    row[f"videos/{name}/to_timestamp"] = (earlier + len(steps)) / fps
            listed.append(row)
            total, earlier = total + len(steps), earlier + len(steps)
        with pq.ParquetWriter(_made(folder / data_path.format(**place)), tables[0].schema) as writer:
            for table in tables:
                writer.write_table(table)
        for name in videos:
            frames = np.concatenate([episode[name] for episode in group])
            write_video(_made(folder / video_path.format(video_key=name, **place)), frames, fps)

    features = {name: _feature(x, name in videos) for name, x in columns.items()}
    features |= {name: {"dtype": dtype, "shape": [1], "names": None} for name, dtype in INDEXES.items()}
    info = {"codebase_version": version, "robot_type": None, "fps": fps, "chunks_size": 1000}
    info |= {"total_episodes": len(episodes), "total_frames": total, "total_tasks": len(tasks)}
    info |= {"splits": {"train": f"0:{len(episodes)}"}, "data_path": data_path}
    info |= {"video_path": video_path if videos else None, "features": features}
    _made(folder / "meta/info.json").write_text(json.dumps(info, indent=4))
    vectors = {name: np.concatenate([e[name] for e in episodes]) for name, x in columns.items() if x.ndim == 2}
    (folder / "meta/stats.json").write_text(json.dumps({name: _statistics(x) for name, x in vectors.items()}))
    if version == "v3.0":
        pd.DataFrame({"task_index": range(len(tasks))}, pd.Index(tasks, name="task")).to_parquet(
            folder / "meta/tasks.parquet"
        )
        pq.write_table(pa.Table.from_pylist(listed), _made(folder / "meta/episodes/chunk-000/file-000.parquet"))
    else:
        for name, rows in ("tasks", [{"task_index": n, "task": x} for n, x in enumerate(tasks)]), ("episodes", listed):
            (folder / f"meta/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def write_video(path, frames, fps):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", fps, {"g": "4", "crf": "10"})
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())


def _cells(values):
    if values.ndim == 4:
        return [{"bytes": _png(frame), "path": f"frame-{step:06d}.png"} for step, frame in enumerate(values)]
    flat = pa.array(values.ravel())
    return flat if values.size == len(values) else pa.FixedSizeListArray.from_arrays(flat, values.shape[1])


def _png(frame):
    Image.fromarray(frame).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _feature(values, is_video):
    if values.ndim < 4:
        return {"dtype": values.dtype.name, "shape": values.shape[1:] or [1], "names": None}
    return {
        "dtype": "video" if is_video else "image",
        "shape": values.shape[1:],
        "names": ["height", "width", "channels"],
    }


def _statistics(values):
    found = {name: getattr(values, name)(0) for name in ("min", "max", "mean", "std")}
    found |= {f"q{percent:02d}": np.percentile(values, percent, axis=0) for percent in (1, 10, 50, 90, 99)}
    return {name: x.tolist() for name, x in found.items()} | {"count": [len(values)]}


def _made(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
