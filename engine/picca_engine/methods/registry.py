"""From `method.name` to a method: a built-in one, or `file.py:Class`."""

import importlib.util
import sys
import traceback
from pathlib import Path

from pydantic import ValidationError

from picca_engine.contract.method_code import MethodCode
from picca_engine.errors import InputError, suggest
from picca_engine.methods.base import Context, Method
from picca_engine.settings.ancestry import PUBLIC_CLASSES, defaults_from
from picca_engine.settings.methods import BUILT_IN_METHODS, MethodSettings, is_custom
from picca_engine.settings.profile import Profile
from picca_engine.settings.section import explain, keys_of


def built_in_method(name: str) -> type[Method]:
    module, _, class_name = BUILT_IN_METHODS[name].implementation.partition(":")
    method: type[Method] = getattr(importlib.import_module(f"picca_engine.methods.{module}"), class_name)
    return method


def resolve_method(profile: Profile, code: MethodCode | None = None) -> tuple[type[Method], MethodSettings]:
    """Returns a profile's method class, and its settings with their defaults filled in.

    A run passes its `code`. Without that, the file is imported where it lies: the user must have named it.
    """
    name = profile.method.name
    if not is_custom(name):
        return built_in_method(name), profile.method
    file, _, class_name = name.rpartition(":")
    source = code.file_to_import(Path(file)) if code else Path(file)
    method = _import_class(source, class_name)
    _check_ancestry(method, source, class_name)
    try:
        return method, method.Settings.model_validate(
            profile.method.model_dump(), context={"folder": Path(file).parent}
        )
    except ValidationError as error:
        findings = explain(error, list(keys_of(method.Settings, {}, "method.")), "method.")
        raise InputError(*(f"{name}: {message}" for _, message in findings)) from None


def check_method(profile: Profile, code: MethodCode | None = None) -> None:
    method, settings = resolve_method(profile, code)
    method.check(settings, profile)


def build_method(context: Context, code: MethodCode | None = None) -> Method:
    method, settings = resolve_method(context.profile, code)
    return method(settings, context)


def _check_ancestry(method: type[Method], file: Path, class_name: str) -> None:
    """Raises if a subclass of a built-in method would lack that method's settings or defaults."""
    for public_name, name in PUBLIC_CLASSES.items():
        if not issubclass(method, ancestor := built_in_method(name)):
            continue
        subject = f"method.name: {file}: {class_name} derives from {public_name}"
        if not issubclass(method.Settings, ancestor.Settings):
            raise InputError(
                f"{subject}, so derive its Settings from picca_engine.{ancestor.Settings.__name__}"
            )
        if defaults_from(f"{file}:{class_name}", file.parent) != name:
            raise InputError(
                f"{subject} in a way that its source does not show, so it lacks {name}'s defaults; "
                f"add picca_engine.{public_name} as its last base class, and start a new run"
            )


def _import_class(file: Path, class_name: str) -> type[Method]:
    spec = importlib.util.spec_from_file_location(f"picca_method_{file.stem}", file)
    if spec is None or spec.loader is None or not file.is_file():
        raise InputError(f"method.name: {file} is no file; its path starts at the profile's folder")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # As when it is run as a script, it can import the files beside it.
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)
        ]
        source = f"{file}, line {lines[-1]}" if lines else file
        raise InputError(
            f"method.name: {source}: {type(error).__name__}: {error}; correct the file"
        ) from error
    methods = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Method)
    }
    if class_name not in methods:
        defined = [name for name, value in methods.items() if value.__module__ == spec.name]
        way_out = suggest(class_name, defined) if defined else "derive it from picca_engine.Method"
        raise InputError(f"method.name: {file} has no method class {class_name!r}; {way_out}")
    return methods[class_name]
