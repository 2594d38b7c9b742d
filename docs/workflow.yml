# Copy to .github/workflows/samebits.yml. validated.run is a recording from the machine on which you validated.
name: samebits
"on": [push, pull_request]
permissions:
  actions: read # A private repository needs this and contents.
  contents: read
  security-events: write
jobs:
  samebits:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # Your requirements name samebits, as a wheel or as: samebits[onnx] @ git+URL
      - run: pip install -r requirements.txt
      - run: >-
          samebits compare model.py:build --on recorded:file=validated.run --on eager
          --junit samebits.xml --sarif samebits.sarif
      - if: ${{ !cancelled() && hashFiles('samebits.sarif') != '' }}
        uses: github/codeql-action/upload-sarif@v4
        with:
          sarif_file: samebits.sarif
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: samebits
          path: samebits.xml
