"""How a line of code begins when no fence announces it, and how a line of prose begins after one.

Each pattern is tried on the head of a line as it grows, so each ends in a character that is not part of a word.
"""

import re

HEAD_LENGTH = 200
# First words that may open a listing: at the start of a line they are not known to be prose.
CODE_KEYWORDS = frozenset(
    """def async class import from print function const let var export func package fn use public private using
    int void struct interface diff SELECT INSERT UPDATE DELETE CREATE ALTER DROP WITH
    select insert update delete create alter drop FROM ARG RUN COPY WORKDIR ENV CMD""".split()
)

_END = r"[ \t\r]*\n"
# A column as no sentence has one: `*`, `u.name`, `user_id` or `count(`.
_COLUMN = r"(?:\*|\w+[._][\w*]|\w+\()"
_NAME = r"\w+(?:\.\w+)*"
_TABLE_GOES_ON = rf"{_NAME}(?:\ (?:as\ )?\w{{1,3}})?(?:;|\ (?:where|join|left|inner|group|order|limit)\ |{_END})"
_OPENINGS = {
    "edit": r"<{5,9}\ | -{5,9}\ SEARCH\s",
    "python": rf"""
        (?:async\ )?def\ \w+[(\[] | class\ \w+(?:\(|:{_END}) | from\ [\w.]+\ import\ | try:{_END} | if\ __name__\W
        | import\ [\w.]+(?:\ as\ \w+)?(?:,\ ?[\w.]+)*{_END} | @[a-z][\w.]*(?:\(|{_END}) | print\( | [\[{{]+[']
        | for\ \w+(?:,\ \w+)*\ in\ [^\s:]+(?:\ [^a-z\s]\S*)*:{_END} | (?:if|while|with)\ .*[=<>()].*:{_END}""",
    "sql": rf"""
        SELECT\s | INSERT\ INTO\s | DELETE\ FROM\s | UPDATE\ [\w."`]+\s(?:SET\s|(?<=\n))
        | WITH\ (?:RECURSIVE\ )?\w+\ AS\W
        | (?:CREATE|ALTER|DROP)\ (?:OR\ REPLACE\ |UNIQUE\ )?(?:TABLE|VIEW|INDEX|DATABASE|SCHEMA|FUNCTION|TRIGGER)\s
        | select(?:\ distinct)?(?:{_END}|\ (?:\w+(?:\ as\ \w+)?,\ ?)*(?:{_COLUMN}.*\W|\*|\w+(?:\ as\ \w+)?,?{_END}))
        | select\ (?:distinct\ )?\w+(?:\ as\ \w+)?
          (?:(?:,\ ?\w+(?:\ as\ \w+)?)+\ from\s|\ from\ {_TABLE_GOES_ON})
        | delete\ from\ {_TABLE_GOES_ON} | update\ {_NAME}(?:\ set\ {_NAME}\ ?=|{_END})
        | insert\ into\ {_NAME}(?:\ ?\(|\ values\W|\ select\s|{_END})
        | with\ (?:recursive\ )?\w+\ as\ ?\(
        | (?:create|alter|drop)\ (?:or\ replace\ |unique\ )?(?:table|view|index)\ (?:if\ (?:not\ )?exists\ )?
          {_NAME}(?:\ ?[(;]|\ (?:as|on|add|drop|rename|alter)\s|{_END})""",
    "dockerfile": rf"""
        FROM\ (?:--platform=|[a-z$][\w./${{}}-]*(?:[:@]\S+)?(?:\ (?i:as)\ |{_END})) | \#\ syntax= | WORKDIR\ [/$]
        | (?:ARG|ENV)\ \w+= | (?:CMD|ENTRYPOINT)\ \[ | RUN\ [a-z./-].*(?:\ install\ |\ &&|\ -)
        | COPY\ (?:--|\S*[./*]\S*\ )""",
    "diff": r"""
        diff\ - | ---\ (?:a/|/dev/null|\S+\.\w+\s) | @@\s | Index:\ \S+[./]\w+\s
        | \*\*\*\ (?:Begin\ Patch\s|(?:Add|Update|Delete)\ File:)""",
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
    r"export|select|where|and|or|order|group|left|right|inner|full|cross|join|on|having|union|case|when|set|values|"
    r"create|alter|drop|insert|update|delete|echo|sudo|pip|npm|git|docker|apt|using)\b"
)
_PROSE = re.compile(
    rf"""
    [A-Z](?:{_LOWER}|['’])*[,:]?\ (?:[^\W\d_][\w'’-]*,?\ [\w`*"']+[\s,.:`*] | `|{_LOWER}+[.:!?]\s | \d+[.:]\s)
    | [A-Z]{_LOWER}+[.:!?]{_END} | (?!{_STATEMENT})(?:{_LOWER}+,?\ ){{4}} | [^\x00-\x7f]{{3}}[^\n]*\W
    | (?:[-*+•]|\d+[.)])\ | \*\*\w+\W | \#{{2,6}}\ | [-=_*]{{3,}}{_END} | \|\ | >\ | `\w+\W | \{{"
    """,
    re.VERBOSE,
)
_KEYWORD_HEAD = re.compile(
    rf"(?:{'|'.join(sorted(CODE_KEYWORDS))})(?: \w* ?)?|FROM \S* ?|-{{5,}} \w*|\*\*\* (?:\w+ ?){{0,2}}"
    r"|select (?:distinct )?(?:[\w.]*+(?: as \w*+)?, ?)*+[\w.]*+(?: as ?\w*+)?(?: from ?[\w.]*+)?(?: \w*)?"
    r"|(?:insert into|delete from|update \w+ set|(?:create|alter|drop) (?:table|view|index))"
    r"(?: if(?: not)?(?: exists)?)?(?: [\w.]*+)?(?: \w*)?"
)
_OPENING_WORDS = "|".join(sorted(CODE_KEYWORDS.union(re.findall("[a-z]{2,}", _OPENING.pattern))))
_SENTENCE = re.compile(
    rf"""[\d"(`|\\]|[^\x00-\x7f]|\*\*[^*]|(?!Index:)[A-Z][a-z]*[ ,:'!?-]|(?!(?:{_OPENING_WORDS}) )[a-z]+ \w"""
)
_PLAIN_ITEM = re.compile(rf"(?:select|update|drop|delete|create)[a-z ]*{_END}")  # "- update drivers"
_DIFF_LINE = re.compile(r"[-+@=\\ ]|\*\*?\Z|\*\*\*|(?:diff|[iI]ndex|new|deleted|old|similarity|rename)\b")


def begins_sentence(head: str) -> bool:
    """Whether a line's first word rules out every opening, which saves the search for one."""
    return _SENTENCE.match(head) is not None


def may_open_code(head: str) -> bool:
    """Whether a line is still no more than a statement's first words, as `public class` and `select a, b` are."""
    return _KEYWORD_HEAD.fullmatch(head) is not None


def opens_code(head: str, *, in_list: bool) -> tuple[bool, str | None]:
    """Whether a line that begins with `head` is code, and its language if that shows."""
    match = _OPENING.match(head)
    if match is None or (in_list and _PLAIN_ITEM.fullmatch(head)):
        return False, None
    return True, None if match.lastgroup in ("c", "any") else match.lastgroup


def resumes_prose(head: str, language: str | None) -> bool:
    """Whether a line that begins with `head`, not indented, ends an unfenced listing."""
    return not _DIFF_LINE.match(head) if language == "diff" else is_prose(head)


def is_prose(head: str) -> bool:
    return _PROSE.match(head) is not None
