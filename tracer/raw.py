"""Any Python value as JSON text. What JSON cannot hold is tagged, never dropped and never an exception.

A tag is an object whose first key is in `TAGS`. docs/storage-format.md lists their shapes.
"""

import base64
import enum
import functools
import json
import math
import sys
import types
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import msgspec

from rollscope.tracer import secrets
from rollscope.tracer.bulk import MAX_INLINE_BYTES, MAX_LISTED_ARRAY, BulkTags, Summarised, is_long
from rollscope.tracer.losses import Losses
from rollscope.tracer.secret_patterns import is_secret_field, may_name_secret
from rollscope.tracer.secrets import MASK, is_in_json, mask_bytes, mask_known
from rollscope.tracer.text import describe_error, format_traceback, is_unicode, storable

TAGS = frozenset(
    f"${name}"
    for name in ("array", "bytes", "cycle", "dict", "float", "image", "int", "object", "omitted", "set", "str", "text")
)

# An object can lead to the whole heap, and it is the training process that walks it. These bound the pause.
MAX_DEPTH = 200
MAX_VALUES = 1_000_000

_encode = msgspec.json.Encoder(enc_hook=attrgetter("value")).encode  # The hook unwraps `Summarised`.
_read_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode

_SCALAR_BASES: dict[type, Any] = {str: str.__str__, int: int.__int__, float: float.__float__}
_SCALARS = frozenset({*_SCALAR_BASES, bool, type(None)})
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType)


def encode(value: object, losses: Losses | None = None, bulk: BulkTags | None = None) -> str:
    """Most metadata is a few plain values, which need no walk: one look at their text shows that all is well."""
    if _is_small_and_plain(value):
        try:
            text = dump(value)
        except UnicodeEncodeError:
            pass
        else:
            if '"$' not in text and not is_in_json(text):
                return text
    return dump(snapshot(value, losses, bulk))


def snapshot(value: object, losses: Losses | None = None, bulk: BulkTags | None = None) -> Any:
    """A copy of `value` that JSON can hold."""
    walk, known = _Walk(bulk), secrets.known()
    copy = walk.visit(value)
    if secrets.known() is not known:  # A credential that it came upon may also be in a part that it had passed.
        copy = _masked_again(copy)
    if walk.omitted and losses is not None:
        losses.add(f"metadata beyond {MAX_DEPTH} levels or {MAX_VALUES:,} values was left out")
    return copy


def summarised(fields: dict[str, Any]) -> dict[str, Any]:
    """`fields`, marked so that of the large arrays in them only the shape and a digest are stored."""
    return {name: value if type(value) in _SCALARS else Summarised(value) for name, value in fields.items()}


def dump(copy: Any) -> str:
    return _encode(copy).decode()


def merge(first: str, second: str) -> str:
    """Two encoded objects as one. Where both have a key, the second's value stands."""
    return dump(_read_members(first) | _read_members(second))


def decode(text: str) -> Any:
    """Undo `encode` for Python's own types. Arrays, images, sets, objects and large values stay as their tags."""
    return json.loads(text, object_hook=_untag)


def _is_small_and_plain(value: object) -> bool:
    """Whether JSON holds it as it is. The limit also ends the search in a cycle."""
    pending: list[Any] = [value]
    for item in pending:
        kind = type(item)
        if kind is str:
            if len(item) > MAX_INLINE_BYTES:
                return False
        elif kind is dict:
            if len(pending) + len(item) > MAX_DEPTH or not _are_ordinary_names(*item):
                return False
            pending += item.values()
        elif kind is int or kind is float:
            if not -(2**63) <= item < 2**63:  # This also refuses NaN.
                return False
        elif item is None or kind is bool:
            continue
        elif kind is Summarised:
            pending.append(item.value)
        elif kind is list and len(pending) + len(item) <= MAX_DEPTH:
            pending += item
        else:
            return False
    return True


@functools.lru_cache(maxsize=1024, typed=True)
def _are_ordinary_names(*keys: object) -> bool:
    return all(type(key) is str and not may_name_secret(key) for key in keys)


def _untag(item: dict[str, Any]) -> Any:
    match item:
        case {"$float": name}:
            return float(name)
        case {"$int": digits}:
            return int(digits, 0)
        case {"$bytes": str(data)}:
            return base64.b64decode(data)
        case {"$str": _, "utf8": data}:
            return base64.b64decode(data).decode(errors="surrogatepass")
        case {"$dict": list() as pairs} if all(type(p) is list and not isinstance(p[0], dict | list) for p in pairs):
            return dict(pairs)
    return item


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` that imports nothing: if the module is not loaded, no value is of its classes."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


class _Walk:
    def __init__(self, bulk: BulkTags | None) -> None:
        self._bulk = bulk
        self._is_summarising = False
        self.omitted = False
        self._budget = MAX_VALUES
        self._ancestors: dict[int, int] = {}

    def visit(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            return self._text(value)
        if value is None or kind is bool:
            return value
        if kind is int:
            if -(2**63) <= value < 2**64:
                return value
            # Python refuses to print more than 4,300 decimal digits.
            return {"$int": str(value) if value.bit_length() < 2000 else hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"$float": str(value)}

        depth = len(self._ancestors)
        if id(value) in self._ancestors:
            return {"$cycle": depth - self._ancestors[id(value)]}
        if depth >= MAX_DEPTH or self._budget <= 0:
            return self._omit(value)
        self._ancestors[id(value)] = depth
        try:
            return self._mapping(value) if kind is dict else self._items(value) if kind is list else self._other(value)
        except RecursionError:
            return self._omit(value)
        except Exception as error:
            return {"$object": _class_name(value), "repr": _repr(value), "error": describe_error(error)}
        finally:
            del self._ancestors[id(value)]

    def _omit(self, value: object) -> dict[str, str]:
        self.omitted = True
        return {"$omitted": _class_name(value)}

    def _text(self, text: str) -> Any:
        if self._bulk is not None and is_long(text):
            return self._bulk.text(text)
        text = mask_known(text)
        if is_unicode(text):
            return text
        return {"$str": storable(text), "utf8": _base64(text.encode(errors="surrogatepass"))}

    def _items(self, items: Iterable[Any]) -> Any:
        if self._is_summarising and self._bulk is not None and (summary := self._bulk.nested_lists(items)):
            return summary
        items = list(items)  # Another thread may be changing the original.
        self._budget -= len(items)
        return [self.visit(item) for item in items]

    def _mapping(self, mapping: Mapping[Any, Any]) -> dict[str, Any]:
        self._budget -= len(mapping)
        pairs = [(key, _hidden(key, item) if _may_hold_secret(key) else item) for key, item in list(mapping.items())]
        visit = self.visit
        keys = [key for key, _ in pairs]
        values = [
            item if item is None or (type(item) is int and 0 <= item < 2**63) else visit(item) for _, item in pairs
        ]
        if not _are_plain(keys):
            keys = [visit(key) for key in keys]
            if not _are_plain(keys) or len(set(keys)) < len(keys):
                return {"$dict": list(zip(keys, values, strict=True))}
        return dict(zip(keys, values, strict=True))

    def _other(self, value: Any) -> Any:
        if type(value) is Summarised:
            return self._summary(value.value)
        if isinstance(value, enum.Enum):
            return {"$object": _class_name(value), "fields": self._mapping({"name": value.name, "value": value.value})}
        if isinstance(value, bytes | bytearray | memoryview):
            data = bytes(value)
            if self._bulk is not None and len(data) > MAX_INLINE_BYTES:
                return self._bulk.file(data)
            return {"$bytes": _base64(mask_bytes(data))}
        for base, to_base in _SCALAR_BASES.items():
            if isinstance(value, base):
                return self.visit(to_base(value))
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return {"$object": _class_name(value), "fields": self._mapping(value._asdict())}
        if isinstance(value, list | tuple | deque):
            return self._items(value)
        if isinstance(value, Mapping):
            return self._mapping(value)
        if isinstance(value, set | frozenset):
            return {"$set": self._items(value)}
        if _is_instance(value, "numpy", "generic"):
            plain = value.item()
            return self.visit(plain if value.dtype.kind in "biufSU" and type(plain) is not type(value) else str(value))
        if _is_instance(value, "numpy", "ndarray"):
            return self._array(value, "numpy", str(value.dtype))
        if _is_instance(value, "torch", "Tensor"):
            return self._tensor(value)
        if _is_instance(value, "PIL.Image", "Image"):
            return self._image(value.convert("RGBA") if value.mode in ("P", "PA") else value)
        return self._object(value)

    def _summary(self, value: Any) -> Any:
        outer, self._is_summarising = self._is_summarising, True
        try:
            return self.visit(value)
        finally:
            self._is_summarising = outer

    def _image(self, image: Any) -> dict[str, Any]:
        tag = {"$image": image.mode, "size": image.size}
        if self._bulk is not None and image.width * image.height * len(image.getbands()) > MAX_INLINE_BYTES:
            return tag | self._bulk.image(image)
        return tag | {"data": _base64(image.tobytes())}

    def _tensor(self, tensor: Any) -> Any:
        if tensor.is_nested:
            return self._items(tensor.unbind())
        dense = tensor.detach().cpu().to_dense()
        try:
            array = dense.numpy(force=True)
        except TypeError:  # numpy has no bfloat16 or float8, and float32 holds both exactly.
            array = dense.float().numpy()
        return self._array(array, "torch", str(tensor.dtype).removeprefix("torch."))

    def _array(self, array: Any, library: str, dtype: str) -> dict[str, Any]:
        tag: dict[str, Any] = {"$array": library, "dtype": storable(dtype), "shape": array.shape}
        if array.size <= MAX_LISTED_ARRAY or array.dtype.kind not in "biufc":
            return tag | {"values": self.visit(array.tolist())}
        if self._bulk is not None and self._is_summarising:
            return tag | self._bulk.digest(array)
        tag["layout"] = array.dtype.str
        if self._bulk is not None and array.nbytes > MAX_INLINE_BYTES:
            return tag | self._bulk.data(array.tobytes())  # Copied now, because an environment may reuse its buffer.
        return tag | {"data": _base64(array.tobytes())}

    def _object(self, value: Any) -> dict[str, Any]:
        tag: dict[str, Any] = {"$object": _class_name(value)}
        fields = {} if isinstance(value, _CODE) else _fields(value)
        if isinstance(value, BaseException):
            fields |= {"args": value.args, "traceback": format_traceback(value)}
        if isinstance(value, Sequence) and not isinstance(value, range):
            return {**tag, "items": self._items(value)}
        if _is_instance(value, "pandas", "DataFrame") or _is_instance(value, "pandas", "Series"):
            fields = value.to_dict()  # Their repr leaves rows out, and their attributes are internals.
        return {**tag, "fields": self._mapping(fields)} if fields else {**tag, "repr": _repr(value)}


def _may_hold_secret(key: object) -> bool:
    return isinstance(key, str) and may_name_secret(key)


def _hidden(name: str, value: Any) -> Any:
    """The mask in place of a credential, which is then known wherever else it turns up."""
    if type(value) in (list, tuple):  # as the values of a header can be
        return [_hidden(name, item) if isinstance(item, str | bytes) else item for item in value]
    text = value.decode(errors="replace") if isinstance(value, bytes) else value
    if not isinstance(text, str) or not is_secret_field(name, text):
        return value
    secrets.learn(str.__str__(text))
    return MASK


def _masked_again(copy: Any) -> Any:
    if isinstance(copy, dict):
        return {key: _masked_again(item) for key, item in copy.items()}
    if isinstance(copy, list | tuple):
        return [_masked_again(item) for item in copy]
    return mask_known(copy) if isinstance(copy, str) else copy


def _are_plain(keys: list[Any]) -> bool:
    """Whether these can be the keys of a JSON object as they are. One look at all of them together is enough."""
    try:
        joined = "\0".join(keys)
    except TypeError:
        return False
    return (
        is_unicode(joined) and mask_known(joined) == joined and TAGS.isdisjoint(keys) and set(map(type, keys)) <= {str}
    )


def _fields(value: object) -> dict[str, Any]:
    """The state that an object stores. Properties are not run, as they could have effects."""
    fields = dict(getattr(value, "__dict__", None) or {})
    for name, slot in _slots_of(type(value)):  # type: ignore[arg-type]
        with suppress(AttributeError):
            fields[name] = slot.__get__(value)
    if _is_instance(value, "pydantic", "BaseModel"):
        fields |= getattr(value, "__pydantic_extra__", None) or {}
    return fields


@functools.lru_cache(maxsize=256)
def _slots_of(kind: type) -> list[tuple[str, types.MemberDescriptorType]]:
    members = (member for cls in kind.__mro__ for member in vars(cls).items())
    return [
        (name, slot)
        for name, slot in members
        if isinstance(slot, types.MemberDescriptorType) and not name.startswith("__")
    ]


def _class_name(value: object) -> str:
    return storable(f"{type(value).__module__}.{type(value).__qualname__}")


def _repr(value: object) -> str:
    try:
        return storable(repr(value))
    except Exception as error:
        return f"<repr() raised {describe_error(error)}>"
