"""What a Dockerfile means, by Docker's reference, up to the point where something must run."""

import io
import tarfile

import pytest

from fireyard.client.contexts import find_ignore_file, pack_context, read_text
from fireyard.control.builds.builder import choose_start
from fireyard.control.builds.context import Context
from fireyard.control.builds.instructions import BuildError
from fireyard.control.builds.plan import Planner
from fireyard.control.builds.stages import Copy, Stage
from fireyard.control.builds.words import WordError, expand
from fireyard.model.builds import BuildTemplate
from fireyard.model.errors import InvalidRequestError
from fireyard.model.image_references import check_reference, pinned, registry_of
from fireyard.model.sandboxes import MachineSize
from fireyard.model.templates import TemplateVersion
from harness.layers import entry, folder, hard_link, symlink, tar_of

SIZE = MachineSize(vcpus=1, memory_mib=512, disk_mib=4096)
FILES = [
    entry("a", b"A"),
    entry("b.txt", b"B"),
    entry("src/deep/c.txt", b"C"),
    folder("src/empty"),
    symlink("src/up", "../a"),
    symlink("out", "/../../src"),
    symlink("loop", "loop"),
    hard_link("twin", "a"),
]


class Inputs:
    def __init__(self, files=FILES):
        self.context = Context(lambda: io.BytesIO(tar_of(*files)))
        self.asked_for = []

    async def base(self, name, instruction):
        self.asked_for.append(name)
        return Stage(
            TemplateVersion(disk_sha256=name, user="root", size=SIZE), entrypoint=("/init",)
        )

    async def fingerprint(self, upload, sources):
        return self.context.fingerprint(sources)


def request_for(text, **options):
    return BuildTemplate(name="t", dockerfile=text, context="0" * 64, **options)


async def plan(text, inputs=None, build_id="first", **options):
    return await Planner(request_for(text, **options), inputs or Inputs(), build_id).plan()


@pytest.mark.parametrize(
    ("text", "result"),
    [
        ("$A/${A}x/$Ax", "a.b/a.bx/"),
        (r"""'$A' "$A" \$A "\n" a\ b""", r"$A a.b $A \n a b"),
        ("${EMPTY:-d} ${EMPTY-d} ${NONE-$A}", "d  a.b"),
        ("${A:+y} ${EMPTY:+y} ${EMPTY+y}", "y  y"),
        ("${P#*/} ${P##*/} ${P%/*} ${P%%/*}", "y/z z x/y x"),
        ("5$ $", "5$ $"),
    ],
)
def test_variables_and_quotes(text, result):
    assert expand(text, {"A": "a.b", "EMPTY": "", "P": "x/y/z"}, "\\") == result


@pytest.mark.parametrize("text", ['"a', "'a", "${A", "${}", "${A/x/y}", "${B:?}", "${B:-" * 99])
def test_a_bad_word_is_refused(text):
    with pytest.raises(WordError):
        expand(text, {"A": "a"}, "\\")


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeffFROM x\r\nENV A=1 B=2\r\nRUN echo hi\r\n",
        "from x\n\n  env A=1 \\  \n  # why\n\n B=2\nrun echo hi",
        "# escape=`\nFROM x\nENV A=1 `\n B=2\nRUN echo hi\n",
        'FROM x\rENV A 1\rENV B "2"\rLABEL a=b\rRUN ["/bin/sh", "-c", "echo hi"]\r',
    ],
)
async def test_however_it_is_saved_it_has_the_same_cache_key(saved):
    assert (await plan(saved)).key == (await plan("FROM x\nENV A=1 B=2\nRUN echo hi\n")).key


async def test_the_scopes_of_arg_and_env():
    stage = await plan(
        "ARG V=1 HIDDEN=1\nFROM x:$V\nARG V\nARG W=w$V$HIDDEN TARGETARCH\nENV E=old\n"
        "ENV E=new F=$E W=env\nARG W=arg\nRUN true\n",
        args={"V": "2", "UNDECLARED": "1"},
    )

    assert stage.base.disk_sha256 == "x:2"
    assert stage.env == {"E": "new", "F": "old", "W": "env"}
    assert stage.steps[0].action.env == stage.env | {"V": "2", "TARGETARCH": "amd64"}


async def test_here_documents():
    stage = await plan(
        "FROM x\nENV A=1\nRUN <<-E\n\techo $A\n\tE\nRUN cat <<E >f\n$A\nE\n"
        "RUN <<E\n#!/bin/x\nE\nCOPY <<one <<'two' /d/\n\"$A\"\none\n$A\ntwo\n"
    )
    alone, fed, script, copy = (step.action for step in stage.steps)

    assert alone.argv == ["/bin/sh", "-c", "echo $A\n"]
    assert fed.argv == ["/bin/sh", "-c", "cat <<E >f\n$A\nE"]
    assert script.script == "#!/bin/x\n"
    assert copy.written == {"one": '"1"\n', "two": "$A\n"}


async def test_only_the_stages_that_the_target_needs_are_looked_at():
    text = "FROM a AS One\nFROM b AS two\nFROM one AS three\nCOPY --from=c /x .\nFROM d\n"

    await plan(text, inputs := Inputs(), target="three")

    assert inputs.asked_for == ["a", "c"]


async def test_a_step_is_run_again_only_if_what_it_copies_has_changed():
    async def keys(*files):
        text = "FROM x\nCOPY a /\nCOPY . /src\n"
        return [step.key for step in (await plan(text, Inputs(files))).steps]

    first, second = await keys(entry("a", b"1"), entry("b"))

    assert await keys(entry("b"), entry("a", b"1", mtime=99, uid=5)) == [first, second]
    assert (await keys(entry("a", b"1"), entry("b", b"2")))[0] == first
    assert (await keys(entry("a", b"1"), entry("b", b"2")))[1] != second
    assert (await keys(entry("a", b"1", mode=0o755), entry("b")))[0] != first


@pytest.mark.parametrize(
    ("lines", "options", "command", "ready"),
    [
        ("", {}, None, None),
        ('CMD ["a"]', {}, ["/init", "a"], None),
        ('ENTRYPOINT ["e"]\nHEALTHCHECK --retries=2 CMD ["h"]', {}, ["e"], ["h"]),
        ('CMD ["a"]\nHEALTHCHECK CMD ["h"]', {"start": "s", "ready": "r"}, "s", "r"),
        ('CMD ["a"]', {"start": ""}, None, None),
    ],
)
async def test_the_start_command(lines, options, command, ready):
    start = choose_start(await plan(f"FROM x\n{lines}"), request_for("", **options))

    assert ((start.command, start.ready) if start else (None, None)) == (command, ready)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ONBUILD RUN x", "ONBUILD is not a supported"),
        ("RUNN x", "RUNN is not a supported"),
        ("RUN --mount=type=cache y", "needs a target"),
        ("RUN --mount=type=nfs,target=/x y", "no type 'nfs'"),
        ("RUN --mount=type=tmpfs,target=/x,size=big y", "not a valid size"),
        ("RUN --mount=type=cache,target=/x,uid=${U:-me} y", "not a valid uid"),
        ("RUN --mount=type=cache,target=/x --mount=target=/y,mode=1 y", "no option 'mode'"),
        ("RUN --mount=type=ssh,required y", "no SSH agent"),
        ("RUN --mount=source=missing,target=/x y", "not in the context"),
        ("RUN --network=none y", "--network=none is not supported"),
        ("COPY --parents a b", "COPY --parents is not supported"),
        ("ADD https://example.com/x.git#main /", "Use RUN git clone"),
        ("ADD git@example.com:x /", "Use RUN git clone"),
        (f"ADD --checksum=sha256:{'0' * 64} a /", "exactly one source, which is a URL"),
        ("COPY --chmod=rwx a b", "--chmod=rwx is not supported"),
        ("COPY a", "number of arguments"),
        ("COPY missing /", "not in the context"),
        ("COPY loop /", "not in the context"),
        ("ENV A", "two arguments"),
        ("ENV A=${B", "closing }"),
        ("RUN <<E\nnever ends", "unterminated"),
        ("FROM --platform=linux/arm64 y", "not linux/arm64"),
    ],
)
async def test_what_cannot_be_built_is_named_with_its_line(line, cause):
    with pytest.raises((BuildError, InvalidRequestError), match=f"(?s)line 3: .*{cause}"):
        await plan(f"FROM x\nRUN true\n{line}\nRUN true\n")


async def test_a_step_is_rebuilt_when_what_it_mounts_or_downloads_may_have_changed():
    async def key(line, files=FILES, build_id="first"):
        return (await plan(f"FROM x\n{line}", Inputs(files), build_id)).key

    mount, add = "RUN --mount=source=a,target=/a y", "ADD https://example.com/x /"
    pinned = add.replace("ADD", f"ADD --checksum=sha256:{'0' * 64}")

    assert await key(mount) == await key(mount, [entry("a", b"A")], "second")
    assert await key(mount) != await key(mount, [entry("a", b"changed")])
    assert await key(add) != await key(add, build_id="second")
    assert await key(pinned) == await key(pinned, build_id="second")


@pytest.mark.parametrize(
    ("sources", "copied"),
    [
        (["a", "b.txt"], {"a": b"A", "b.txt": b"B"}),
        (["src"], {".": None, "deep": None, "deep/c.txt": b"C", "empty": None, "up": "../a"}),
        (["*.txt", "s?c/*/*.txt", "none*"], {"b.txt": b"B", "c.txt": b"C"}),
        (["src/up", "twin"], {"twin": b"A", "up": b"A"}),
        (["../../out/deep/"], {".": None, "c.txt": b"C"}),
    ],
)
def test_which_files_a_copy_means(sources, copied):
    parts = Inputs().context.pack(Copy(sources, {}, "/", None, None, unpacks=False))

    with tarfile.open(fileobj=io.BytesIO(b"".join(parts))) as archive:
        found = {
            m.name: m.linkname
            if m.issym()
            else None
            if m.isdir()
            else archive.extractfile(m).read()
            for m in archive
        }
    assert found == copied


@pytest.mark.parametrize(
    "damaged",
    [
        b"not a tar" * 99,
        tar_of(entry("a", bytes(9999)), mode="w:gz")[:-30],
        tar_of(entry("a" * 99_999)),
    ],
    ids=["text", "cut short", "long header"],
)
def test_a_damaged_context_is_refused(damaged):
    with pytest.raises(InvalidRequestError, match="tar cannot be used"):
        Context(lambda: io.BytesIO(damaged))


@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        ("*.md", "docs/a.md docs/x/b.md src/a.py"),
        ("**/*.md\n!README.md", "README.md src/a.py"),
        ("# docs\n /docs/ \n!docs/x\nREADME.[a-z]?", "docs/x/b.md src/a.py"),
        ("\ufeff*\r\n!./src\r\n", "src/a.py"),
    ],
)
def test_dockerignore(tmp_path, rules, kept):
    for name in ("README.md", "docs/a.md", "docs/x/b.md", "src/a.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / ".dockerignore").write_text(f"{rules}\n.dockerignore")

    pack_context(tmp_path, find_ignore_file(tmp_path, None), packed := io.BytesIO())

    with tarfile.open(fileobj=io.BytesIO(packed.getvalue())) as archive:
        assert [member.name for member in archive if member.isreg()] == kept.split()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_dockerfile_reads_the_same_in_any_editors_encoding(tmp_path, encoding):
    (tmp_path / "Dockerfile").write_bytes("FROM x\r\nRUN é\r\n".encode(encoding))

    assert read_text(tmp_path / "Dockerfile") == "FROM x\nRUN é\n"


@pytest.mark.parametrize(
    ("image", "registry", "by_digest"),
    [
        ("python:3.12", "docker.io", "python@D"),
        ("team/app", "docker.io", "team/app@D"),
        ("localhost:5000/a/b:1", "localhost:5000", "localhost:5000/a/b@D"),
        (f"ghcr.io/a:1@sha256:{'0' * 64}", "ghcr.io", "ghcr.io/a@D"),
    ],
)
def test_images_names(image, registry, by_digest):
    assert (registry_of(check_reference(image)), pinned(image, "D")) == (registry, by_digest)
