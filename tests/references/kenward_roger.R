source("common.R")
suppressMessages(library(lmerTest))

control <- lmerControl("bobyqa", optCtrl = list(rhoend = 1e-10))

# `joint` matches the names of the coefficients that the F test takes.
kr_case <- function(data, formula, joint) {
  fit <- suppressMessages(lmer(as.formula(formula), read_table(data), control = control))
  rows <- coef(summary(fit, ddf = "Kenward-Roger"))
  tested <- grepl(joint, rownames(rows))
  f <- contest(fit, diag(nrow(rows))[tested, , drop = FALSE], ddf = "Kenward-Roger")
  list(
    data = data, formula = formula, loglik = c(logLik(fit)), names = I(rownames(rows)),
    coefficients = I(unname(rows[, 1])), joint = I(rownames(rows)[tested]),
    "kenward-roger" = list(
      std_errors = I(unname(rows[, 2])), df = I(unname(rows[, 3])), F = f[["F value"]],
      df_denom = f$DenDF, p = f[["Pr(>F)"]]
    )
  )
}

write_cases(
  "kenward_roger", c("lme4", "lmerTest", "pbkrtest"), "Kenward and Roger's tests, by REML.",
  list(
    slopes = kr_case("sleepstudy_thinned", "Reaction ~ Days + (Days | Subject)", "."),
    independent = kr_case("sleepstudy_thinned", "Reaction ~ Days + (Days || Subject)", "."),
    litters = kr_case("rat_pups", "weight ~ Treatment * sex + Lsize + (1 | Litter)", "Treatment"),
    nested = kr_case("oats", "y ~ Variety * nitro + (1 | Block / Variety)", "Variety"),
    "nested slopes" = kr_case(
      "cake_thinned",
      "angle ~ recipe * heat + (heat | replicate) + (1 | recipe:replicate)", "recipe"
    ),
    crossed = kr_case("Penicillin_thinned", "diameter ~ 1 + (1 | plate) + (1 | sample)", "."),
    singular = kr_case("Dyestuff2_thinned", "Yield ~ 1 + (1 | Batch)", ".")
  )
)
