# The papers' studies, one command each: make -C studies primes DATA=folder
# docs/papers.md says what DATA holds. SIZE=paper takes the configs at the papers' size.
SIZE ?= small
DATA ?= data
OUT ?= ../runs/$(SIZE)
SEALFED ?= ../.venv/bin/sealfed

FEMNIST ?= $(DATA)/femnist/femnist.parquet
SENT140 ?= $(DATA)/sent140/sent140.csv
CELEBA ?= $(DATA)/celeba
INSTRUCTIONS ?= $(DATA)/natural_instructions/natural_instructions.jsonl
MMLU ?= $(DATA)/mmlu

sweep = $(SEALFED) sweep $(SIZE)/$(1).toml --out "$(OUT)/$(1)" --set "data.path=$(2)" $(FLAGS)

.PHONY: primes ranks ablations

primes:
	$(call sweep,primes-femnist,$(FEMNIST))
	$(call sweep,primes-sent140,$(SENT140))
	$(call sweep,primes-long,$(FEMNIST))
ifeq ($(SIZE),paper)
	$(call sweep,primes-celeba,$(CELEBA))
endif

ranks:
	$(call sweep,ranks,$(INSTRUCTIONS))
	$(call sweep,mmlu,$(INSTRUCTIONS)) --set "eval.mmlu=$(MMLU)"

ablations:
	$(call sweep,ablations,$(INSTRUCTIONS))
