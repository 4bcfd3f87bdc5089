site_name: npu_async
site_description: An emulator of the Ascend NPU runtime, for testing fault-tolerant training
site_dir: build/site
use_directory_urls: false  # so that the pages open from the disk too
theme:
  name: mkdocs
  highlightjs: false  # It would come from the network.
hooks:
  - docs/site_hooks.py
exclude_docs: |
  site_hooks.py
  __pycache__/
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - Contents: index.md
      - Overview: overview.md
      - 简介: overview.zh-CN.md
      - Tutorial: tutorial.md
      - Changelog: changelog.md
  - Tasks:
      - recovery.md
      - hangs.md
      - scale.md
      - ci.md
      - recovery-code.md
      - troubleshooting.md
  - Guides:
      - scripts.md
      - clients.md
      - faults.md
      - checks.md
      - explore.md
      - explain.md
      - races.md
      - report.md
      - roles.md
      - pytest.md
      - async-api.md
  - Full size:
      - shapes.md
      - ranks.md
      - plan.md
      - step-time.md
      - checkpoint-interval.md
      - recovery-time.md
  - Reference:
      - commands.md
      - exit-statuses.md
      - variables.md
      - python-api.md
      - event-log.md
      - operators.md
      - dtensor.md
      - graphs.md
      - storage.md
      - rpc.md
  - Background:
      - fidelity.md
      - hardware.md
      - performance.md
      - patches.md
      - architecture.md
      - contributing.md
