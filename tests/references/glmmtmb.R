# Links that are not canonical, where lme4's Laplace approximation uses the expected information.
source("common.R")

herds <- "cbind(incidence, size - incidence) ~ factor(period) + (1 | herd)"

write_cases(
  "glmmtmb", c("glmmTMB", "TMB"),
  paste(
    "nlminb, then Newton's steps. Errors come from the Hessian over all parameters. The negative",
    "binomial's dispersion is theta in Var(y) = mu + mu^2 / theta."
  ),
  list(
    cbpp_cloglog = glmmtmb_case("cbpp", herds, binomial("cloglog"), "binomial"),
    cbpp_probit = glmmtmb_case("cbpp", herds, binomial("probit"), "binomial"),
    grouseticks_nbinom2 = glmmtmb_case(
      "grouseticks", "TICKS ~ factor(YEAR) + I(cHEIGHT / 100) + (1 | BROOD)", glmmTMB::nbinom2(),
      "negativebinomial"
    )
  )
)
