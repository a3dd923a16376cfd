"""Fit both headline models, print their summaries, and save their plots in demo-output/."""

from pathlib import Path

import curetree
import hetglmm

output = Path("demo-output")
output.mkdir(exist_ok=True)

print("Gene pairs that predict a tumour subtype, in four simulated studies\n")
tumours = hetglmm.datasets.simulate_expression(n_samples=800, n_genes=300, n_pairs=4, rng=0)
genes = tumours.attrs["genes"]
signature = hetglmm.penalized_glmm("basal ~ tsp(genes) + (tsp | study)", tumours).fit()
print(signature.summary())
print("Planted pairs:", ", ".join(">".join(pair) for pair in tumours.attrs["pairs"]))
signature.plot_effects().savefig(output / "pair-effects.png", dpi=150)
signature.plot_path().savefig(output / "pair-path.png", dpi=150)

print("\n\nWho is cured of leukaemia by a bone-marrow transplant?\n")
bmt = curetree.datasets.load_bmt()
marrow = curetree.mixture_cure("Surv(t, d) ~ tree(age, donor_age) | cox(age)", bmt).fit()
print(marrow.summary())
marrow.plot_fit().savefig(output / "bmt-fit.png", dpi=150)

print("\n\nWhich children are cured of Wilms' tumour?\n")
nwtco = curetree.datasets.load_nwtco()
formula = "Surv(edrel, rel) ~ tree(histol, stage, age) | cox(histol, stage)"
wilms = curetree.mixture_cure(formula, nwtco).fit()
print(wilms.summary())
wilms.plot_tree().savefig(output / "nwtco-tree.png", dpi=150)
wilms.plot_fit(by="histol").savefig(output / "nwtco-fit.png", dpi=150)

print(f"\nThe plots are in {output}/")
