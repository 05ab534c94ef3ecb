"""Textual's driver, made to outlive any input and to end the app when its terminal is gone."""

import asyncio
import codecs
import os
import select
import signal
import sys
from contextlib import suppress
from typing import Any, TextIO

from textual._xterm_parser import XTermParser
from textual.app import App
from textual.drivers.linux_driver import LinuxDriver
from textual.message import Message

# The old form of a mouse report goes on with three bytes that are numbers, and not text.
OLD_MOUSE_REPORT = b"\x1b[M"
POLL_SECONDS = 0.1


class InputReader:
    """Turns a terminal's bytes into events, and drops what it cannot make sense of."""

    def __init__(self, encoding: str) -> None:
        self.parser = XTermParser()
        self._decoder = codecs.getincrementaldecoder(encoding)(errors="ignore")
        self._recent = b""

    def events(self, byte: bytes) -> list[Message]:
        is_number = OLD_MOUSE_REPORT in self._recent
        self._recent = (self._recent + byte)[-len(OLD_MOUSE_REPORT) - 2 :]
        # The parser drops such a report if it gets one character for each number.
        text = "\N{REPLACEMENT CHARACTER}" if is_number else self._decoder.decode(byte)
        try:
            return list(self.parser.feed(text)) if text else []
        except Exception:
            # Line noise can spell a key that no character has, and the parser then gives up for good.
            self.parser = XTermParser()
            return []


class _Output:
    """A stream that drops what it cannot write. If Textual's writer died, the app would wait for it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        with suppress(OSError):
            self._stream.write(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()


class TerminalDriver(LinuxDriver):
    def __init__(self, app: App[Any], **options: Any) -> None:
        super().__init__(app, **options)
        self.app = app
        self.loop = asyncio.get_running_loop()
        self._file: Any = _Output(self._file)
        self._on_terminal = [descriptor for descriptor in range(3) if os.isatty(descriptor)]
        self.loop.add_signal_handler(signal.SIGHUP, self._hang_up)
        for number in (signal.SIGTERM, signal.SIGINT):
            self.loop.add_signal_handler(number, app.exit)

    def run_input_thread(self) -> None:
        reader = InputReader(sys.stdin.encoding)
        while not self.exit_event.is_set():
            events = []
            if select.select([self.fileno], [], [], POLL_SECONDS)[0]:
                if not (data := self._read()):
                    # A wrapper or a shell's trap may keep SIGHUP from arriving.
                    self.loop.call_soon_threadsafe(self._hang_up, True)
                    return
                events = [event for byte in data for event in reader.events(bytes([byte]))]
            for event in (*events, *reader.parser.tick()):
                self.process_message(event)

    def _read(self) -> bytes:
        """Returns the waiting input, or nothing if the terminal has hung up."""
        with suppress(OSError):
            return os.read(self.fileno, 4096)
        return b""

    def _hang_up(self, is_gone: bool = False) -> None:
        """Ends the app, and sends its last lines nowhere if they could not be written."""
        for descriptor in self._on_terminal:
            # A closing terminal fails a read a moment before it stops counting as a terminal.
            if is_gone or not os.isatty(descriptor):
                os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        self.app.exit()
