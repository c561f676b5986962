"""How a line of code begins when no fence announces it, and how a line of prose begins after one.

Each pattern is tried on the head of a line as it grows, so each ends in a character that is not part of a word.
"""

import re

HEAD_LENGTH = 200
# First words that may open a listing: at the start of a line they are not known to be prose.
KEYWORDS = frozenset(
    """def async class import from print function const let var export func package fn use public private using
    int void struct interface select SELECT INSERT UPDATE DELETE CREATE ALTER DROP WITH diff""".split()
)

_END = r"[ \t\r]*\n"
_OPENINGS = {
    "python": rf"""
        (?:async\ )?def\ \w+[(\[] | class\ \w+(?:\(|:{_END}) | from\ [\w.]+\ import\ | try:{_END} | if\ __name__\W
        | import\ [\w.]+(?:\ as\ \w+)?(?:,\ ?[\w.]+)*{_END} | @[a-z][\w.]*(?:\(|{_END}) | print\( | [\[{{]+[']
        | for\ \w+(?:,\ \w+)*\ in\ [^\s:]+(?:\ [^a-z\s]\S*)*:{_END} | (?:if|while|with)\ .*[=<>()].*:{_END}""",
    "sql": r"""
        SELECT\s | INSERT\ INTO\s | DELETE\ FROM\s | UPDATE\ [\w."`]+\s(?:SET\s|(?<=\n))
        | WITH\ (?:RECURSIVE\ )?\w+\ AS\W
        | (?:CREATE|ALTER|DROP)\ (?:OR\ REPLACE\ |UNIQUE\ )?(?:TABLE|VIEW|INDEX|DATABASE|SCHEMA|FUNCTION|TRIGGER)\s
        | select\ (?:\*|[\w.()*]+(?:,\ ?[\w.()*]+)+)\ from\s | select\ \S+\ from\ \w+(?:;|\ where\ |\n)
        | insert\ into\ \w+\ ?\( | create\ table\ \w+\ ?\(""",
    "diff": r"diff\ -- | ---\ (?:a/|/dev/null|\S+\.\w+\s) | @@\ - | \*\*\*\ Begin\ Patch\s",
    "shell": r"""
        \#!/ | \$\ [a-z./]\S*\s(?![=+^<>-]\s) | sudo\ | (?:pip3?|npm|apt|apt-get|brew|cargo|conda)\ install\s
        | git\ (?:init|clone|commit|checkout|push|pull|add)\s | (?:curl|docker\ run|ls|rm)\ -
        | (?:mkdir|chmod|wget|kubectl|npx)\  | cd\ \S+(?:\n|\ &&)""",
    "c": rf"""
        \#(?:include|define|pragma|ifndef)\W | //\ | /\*[\s*] | package\ [\w.]+;?{_END} | using\ [\w. ]+; | use\ \w+::
        | import\ (?:[({{*"]|[\w.*]+;|\w+\ from\ ['"]) | (?:export\ (?:default\ )?)?(?:async\ )?function\*?\ ?\w*\(
        | (?:export\ )?(?:const|let|var)\ (?:mut\ )?(?:\w+\ ?[=:;]|[{{\[])
        | func\ (?:\(|\w+[(\[]) | (?:pub\ )?fn\ \w+[(<]
        | (?:public|private|protected)\ (?:(?:static|class|final|void|interface)\ |\S+\ \w+\()
        | (?:int|void|char|bool|float|double|long|auto)\ \*?\w+(?:\(|\ =\ ) | (?:for|while|if|switch)\ ?\([^)]*[;=<>]
        | (?:export\ |pub\ )?(?:class|struct|interface|enum|type|impl)\ [\w<>:, ]+\{{""",
    "any": rf"""
        (?:[a-z_][\w.]*|[A-Z][A-Z_\d]+)(?:\[[^\]]*\])?(?:,\ [a-z_]\w*)*(?::\ [\w\[\], ]+)?\ [-+*/:]?=\s
        | [a-z_][\w.]*\((?:["'{{]|.*\);?{_END}) | [A-Za-z_]\w*(?:\.\w+)+\( | \[[a-z_][\w.]*\(
        | [.\#]?[a-z][\w-]*\ \{{{_END}(?<!json\ \{{\n)""",
}
_OPENING = re.compile("|".join(f"(?P<{name}>{pattern})" for name, pattern in _OPENINGS.items()), re.VERBOSE)

_LOWER = r"[^\W\dA-Z_]"
_STATEMENT = (
    r"(?:return|import|from|for|while|if|elif|else|with|assert|raise|yield|del|public|private|static|const|"
    r"export|select|where|and|or|order|group|left|inner|join|on|echo|sudo|pip|npm|git|docker|apt|using)\b"
)
_PROSE = re.compile(
    rf"""
    [A-Z](?:{_LOWER}|['’])*[,:]?\ (?:[^\W\d_][\w'’-]*,?\ [\w`*"']+[\s,.:`*] | `|{_LOWER}+[.:!?]\s | \d+[.:]\s)
    | [A-Z]{_LOWER}+[.:!?]{_END} | (?!{_STATEMENT})(?:{_LOWER}+,?\ ){{4}} | [^\x00-\x7f]{{3}}[^\n]*\W
    | (?:[-*+•]|\d+[.)])\ | \*\*\w+\W | \#{{2,6}}\ | [-=_*]{{3,}}{_END} | \|\ | >\ | `\w+\W | \{{"
    """,
    re.VERBOSE,
)
_KEYWORD_HEAD = re.compile(rf"(?:{'|'.join(sorted(KEYWORDS))})(?: \w* ?)?")
_DIFF_LINE = re.compile(r"[-+@\\ ]|\*\*\*|(?:diff|index|new|deleted|old|similarity|rename)\b")


def may_open_code(head: str) -> bool:
    """Whether a line is still a keyword and at most one word more, as `public class` is."""
    return _KEYWORD_HEAD.fullmatch(head) is not None


def opens_code(head: str) -> tuple[bool, str | None]:
    """Whether a line that begins with `head` is code, and its language if that shows."""
    match = _OPENING.match(head)
    if match is None:
        return False, None
    return True, None if match.lastgroup in ("c", "any") else match.lastgroup


def resumes_prose(head: str, language: str | None) -> bool:
    """Whether a line that begins with `head`, not indented, ends an unfenced listing."""
    return not _DIFF_LINE.match(head) if language == "diff" else is_prose(head)


def is_prose(head: str) -> bool:
    return _PROSE.match(head) is not None
