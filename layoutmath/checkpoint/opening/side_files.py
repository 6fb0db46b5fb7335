"""The files beside a checkpoint's tensors: which are carried to the output, and which are left behind.

Every file of a source is read, carried, or named in a warning. Only what tools strew into any folder is passed over.
"""

import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence

from layoutmath.checkpoint.contents.metadata import CONFIG, Origin
from layoutmath.checkpoint.formats import FORMATS
from layoutmath.checkpoint.formats.common import folders
from layoutmath.checkpoint.opening import holds_checkpoint
from layoutmath.checkpoint.parsing import MAX_HEADER, blame, listing, parse_json_value
from layoutmath.checkpoint.storage.base import Location
from layoutmath.errors import LayoutError

MAX_BYTES, MAX_FILES = 64 << 20, 1000  # of a file or a subfolder that is carried without being known

_LITTER = ("._*", ".ds_store", "thumbs.db", "__pycache__", ".git", ".gitattributes", ".gitignore", ".cache")
_CONFIGURATION = (
    *("*config*.json", "tokenizer*", "vocab*", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template*", "*.model", "*.spm", "*.tiktoken"),
)
_MODEL_MARKS = ("*config*.json", "modules.json", "params.json")
_QUANTISERS_CONFIGS = ("hf_quant_config.json", "quantize_config.json", "quant_config.json", "quantization_config.json")
_CHECKPOINT_FILES = tuple(glob for entry in FORMATS if entry.replaceable for glob in (*entry.marks, *entry.others))
# Beside new weights, these would be stale: the same model in another form, and what a trainer knows of the old files.
_NEVER_CARRIED = (
    *_CHECKPOINT_FILES,
    *(f"*.{suffix}" for suffix in ("bin", "pt", "pth", "h5", "keras", "msgpack", "npz", "ot", "gguf", "tflite", "pb")),
    *("*.onnx", "*.onnx_data", "*.mlmodel", "*.mindir", "*.index*.json", "*.meta"),
    *("*.log", "events.out.*", "trainer_state.json", "latest*"),
)


def _walk(location: Location, name: str, depth: int = 8) -> Iterator[tuple[str, Location]]:
    """All but folders, by relative name. Links may lead in a circle, so a folder that is too deep is not entered."""
    if depth and location.is_dir():
        for child in location.children():
            if not child.matches(*_LITTER):
                yield from _walk(child, f"{name}/{child.name}", depth - 1)
    else:
        yield name, location


def _known_files(folder: Location) -> list[Location]:
    """The configuration, the tokenizer and any custom code."""
    return folder.files(*_CONFIGURATION, *(["*.py"] if (folder / CONFIG).is_file() else []))


def _module_folders(folder: Location) -> Collection[object]:
    """Those that a sentence-transformers model is made of. They may have weights of their own."""
    if not (modules := folder / "modules.json").is_file():
        return ()
    with blame(modules):
        listed = parse_json_value(modules.read_all(MAX_HEADER))
    return [entry.get("path") for entry in listed if isinstance(entry, dict)] if isinstance(listed, list) else ()


def _small_files(child: Location) -> dict[str, Location]:
    """The files in a folder, or the file itself, if they are few, small, and hold no weights."""
    files: dict[str, Location] = {}
    total = 0
    for name, file in _walk(child, child.name):
        entry = file.entry()
        total += entry.size if entry else 0
        if file.matches(*_NEVER_CARRIED) or total > MAX_BYTES or len(files) == MAX_FILES:
            return {}
        files[name] = file
    return files


def model_files(folder: Location) -> dict[str, Location]:
    """What travels with the model in this folder, by relative name. If it has a configuration, that is nearly all."""
    files = {file.name: file for file in _known_files(folder) if not file.matches(*_CHECKPOINT_FILES)}
    if folder.files(*_MODEL_MARKS):
        modules = _module_folders(folder)
        for child in folder.children():
            if child.name in modules:
                files.update(_walk(child, child.name))
            elif child.matches("*") and not child.matches(*_LITTER) and not folders.RANK_FOLDER.fullmatch(child.name):
                files |= _small_files(child)
    return {name: file for name, file in files.items() if file.is_file()}


def carried(origin: Origin, inputs: Collection[Location]) -> dict[str, Location]:
    """The side files of a source and of its model folder, which goes first. A warning names all that is left behind.

    `inputs` are other files that this run reads, such as rule files. They are neither carried nor missed.
    """
    assert origin.given is not None and origin.location is not None and origin.model is not None
    homes = [origin.model] if not origin.location.is_dir() else [origin.location, origin.model]
    passed_over = {*inputs, *origin.explained, *(file.location for file in origin.files)}
    files = {name: file for home in dict.fromkeys(homes) for name, file in model_files(home).items()}
    if not origin.location.is_dir() and origin.model == origin.location.parent:
        # Around one file there may be anything, so only what is known to be a model's comes along.
        known = _known_files(origin.model)
        left = [name for name, file in files.items() if file not in known and file not in passed_over]
        files = {name: file for name, file in files.items() if file in known}
    else:
        left = []
    files = {name: file for name, file in files.items() if file not in passed_over}
    if origin.config is not None:  # the weights were dequantised, and with these a loader would take them for FP8
        stale = [name for name in _QUANTISERS_CONFIGS if name in files]
        left += stale
        passed_over |= {files.pop(name) for name in stale}
    if origin.given.is_dir():
        left += _left_behind(origin.given, origin.location, files, passed_over)
    if left:
        warnings.warn(f"{origin.given}: not copied to the output: {listing(left, 1000)}", stacklevel=4)
    return files


def _left_behind(
    folder: Location, step: Location, files: Mapping[str, Location], passed_over: Collection[Location]
) -> list[str]:
    """A folder of which nothing is read or carried is named as a whole. So is a name that several ranks have."""
    accounted = {*passed_over, *files.values()}
    entered = {parent for file in accounted for parent in file.path.parents}
    left: dict[str, None] = {}

    def visit(home: Location, name: str, shown: str) -> None:
        """`name` is what the files in `home` would be carried under."""
        for child in home.children():
            is_rank = folders.RANK_FOLDER.fullmatch(child.name) is not None
            if child in accounted or child.matches(*_LITTER) or name + child.name in files:
                continue
            if child.path in entered:
                inner = "" if child == step or is_rank else f"{name}{child.name}/"
                visit(child, inner, shown + ("rank_*/" if is_rank else f"{child.name}/"))
            else:
                left[shown + child.name + ("/" if child.is_dir() else "")] = None

    visit(folder, "", "")
    return list(left)


def check_replaceable(folder: Location, overwrite: bool, incoming: Mapping[str, Location]) -> bool:
    """Whether there is an output already. It is refused, unless it may be replaced and has nothing else to lose.

    `incoming` are the side files of the new output. A copy of one of them is no loss.
    """
    if folder.entry() is None or (folder.is_dir() and not folder.children()):
        return False
    if not folder.is_dir() or not holds_checkpoint(folder):
        raise LayoutError(
            f"{folder} exists and is no checkpoint folder, so it is never replaced; choose another output"
        )
    if others := _strays(folder, [name for name, file in incoming.items() if _is_copy(folder / name, file)]):
        raise LayoutError(
            f"{folder} has more than a checkpoint's own files, so it is never replaced;"
            f" move {listing(others, 3)} away, or choose another output"
        )
    if not overwrite:
        raise LayoutError(f"{folder} exists; replace it with --overwrite, or choose another output")
    return True


def _is_copy(first: Location, second: Location) -> bool:
    sizes = [entry.size for file in (first, second) if file.is_file() and (entry := file.entry())]
    return (
        len(sizes) == 2
        and sizes[0] == sizes[1] <= MAX_BYTES
        and first.read_all(MAX_BYTES) == second.read_all(MAX_BYTES)
    )


def _strays(folder: Location, copies: Collection[str] = ()) -> list[str]:
    """What would be lost with `folder`, beside a checkpoint. That includes links, which others may be reached by."""
    entries = [entry for entry in FORMATS if folder.files(*entry.marks)]
    recorded = [entry.load().side_files(folder) for entry in entries]
    own = {name for names in (copies, *recorded) for name in names or ()}
    # An output of ours has copies of Python files. Elsewhere they may be the only ones.
    is_ours = any(names is not None for names in recorded)
    own.update(file.name for file in _known_files(folder) if is_ours or not file.matches("*.py"))
    found: list[str] = []
    for child in folder.children():
        if child.is_link() or not (child.is_file() or child.is_dir()):
            found.append(child.name)
        elif folders.RANK_FOLDER.fullmatch(child.name) and child.is_dir():
            found += [f"{child.name}/{name}" for name in _strays(child)]
        elif child.is_dir():
            found += _unlisted(child, own)
        elif child.name not in own and not _is_checkpoint_file(child):
            found.append(child.name)
    return found


def _is_checkpoint_file(file: Location) -> bool:
    return file.matches(*_CHECKPOINT_FILES, "._*", ".ds_store") and not file.matches("*strategy*")


def _unlisted(folder: Location, own: Collection[str]) -> Sequence[str]:
    if not any(name.startswith(f"{folder.name}/") for name in own):
        return [folder.name]
    return [name for name, file in _walk(folder, folder.name) if name not in own or file.is_link()]
