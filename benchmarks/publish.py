"""`python -m benchmarks.publish` copies each section's latest table into docs/performance.md."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
TABLES = ROOT / "runs" / "bench"
_BLOCK = re.compile(r"(<!-- bench ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def main() -> None:
    def refreshed(block: re.Match[str]) -> str:
        if not (file := TABLES / f"{block[2]}.md").exists():
            return block[0]
        print(f"Copied {file}")
        return f"{block[1]}\n{file.read_text(encoding='utf-8')}\n{block[3]}"

    page = ROOT / "docs" / "performance.md"
    page.write_text(_BLOCK.sub(refreshed, page.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main()
