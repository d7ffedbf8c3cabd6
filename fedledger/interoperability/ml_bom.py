"""A model's provenance as a CycloneDX ML-BOM."""

from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

from cyclonedx.model import HashAlgorithm, HashType, Property
from cyclonedx.model.bom import Bom
from cyclonedx.model.component import Component, ComponentType, Pedigree
from cyclonedx.model.contact import OrganizationalEntity
from cyclonedx.model.model_card import Considerations, ModelCard, PerformanceMetric, QuantitativeAnalysis
from cyclonedx.output.json import JsonV1Dot7

from fedledger.auditing.provenance import Ancestor, Contributor, Provenance
from fedledger.formatting import format_ranges, format_reason
from ledger.storage.files import write_private_file


def write_ml_bom(model_path: Path, provenance: Provenance, quality: Mapping[str, float]) -> Path:
    """Write the BOM of the model at `model_path`, and return its path. `quality` is what the coordinator reported."""
    ancestors = [
        _build_ancestor(model_path.name, item) for item in provenance.lineage if item.round != provenance.round
    ]
    model = _build_ancestor(
        model_path.name, next(item for item in provenance.lineage if item.round == provenance.round)
    )
    model.model_card = _build_model_card(provenance, quality)
    model.pedigree = Pedigree(ancestors=ancestors) if ancestors else None
    model.properties.update(_build_properties(federation=provenance.federation, history=provenance.history))
    inputs = [_build_training_data(contributor) for contributor in provenance.contributors]
    inputs += [
        Component(type=ComponentType.FILE, name=name, bom_ref=f"attachment-{index}", hashes=_build_hashes(digest))
        for index, (name, digest) in enumerate(provenance.attachments.items())
    ]
    bom = Bom(components=inputs)
    bom.metadata.component = model
    bom.metadata.tools.components.add(
        Component(type=ComponentType.APPLICATION, name="fedledger", version=version("fedledger"))
    )
    bom.register_dependency(model, inputs)
    path = Path(f"{model_path}.cdx.json")
    write_private_file(path, JsonV1Dot7(bom).output_as_string(indent=2).encode())
    return path


def _build_hashes(digest: str) -> list[HashType]:
    return [HashType(alg=HashAlgorithm.SHA_256, content=digest)]


def _build_properties(**values: str) -> list[Property]:
    return [Property(name=f"fedledger:{name}", value=value) for name, value in values.items()]


def _build_ancestor(name: str, ancestor: Ancestor) -> Component:
    properties = _build_properties(rule=ancestor.rule, status=ancestor.standing)
    properties += [Property(name="fedledger:approved_by", value=member) for member in ancestor.approved_by]
    properties += [Property(name="fedledger:disputed_by", value=member) for member in ancestor.disputed_by]
    return Component(
        type=ComponentType.MACHINE_LEARNING_MODEL,
        name=name,
        version=str(ancestor.round),
        bom_ref=f"round-{ancestor.round}",
        hashes=_build_hashes(ancestor.model),
        properties=properties,
    )


def _build_training_data(contributor: Contributor) -> Component:
    return Component(
        type=ComponentType.DATA,
        name=contributor.name,
        description="The local training data of a client. The federation received only its model updates.",
        bom_ref=f"client-{contributor.key}",
        supplier=OrganizationalEntity(name=contributor.sponsor),
        properties=_build_properties(
            key=contributor.key, status=contributor.status, rounds=format_ranges(contributor.rounds)
        ),
    )


def _build_model_card(provenance: Provenance, quality: Mapping[str, float]) -> ModelCard:
    limitations = [f"Not releasable: {format_reason(reason)}" for reason in provenance.releasability.reasons]
    if provenance.approximate:
        limitations.append("The model descends from an approximate recovery: removed clients may still influence it.")
    metrics = [
        PerformanceMetric(type=name, value=str(value), slice_="the coordinator's validation set, as it reported")
        for name, value in quality.items()
    ]
    return ModelCard(
        quantitative_analysis=QuantitativeAnalysis(performance_metrics=metrics) if metrics else None,
        considerations=Considerations(technical_limitations=limitations) if limitations else None,
    )
