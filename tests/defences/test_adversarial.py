import torch
import torch.nn.functional as F

import samebits as sb


def test_training_resists_an_attack_and_leaves_the_given_model_alone(classifier, images):
    labels, weights = classifier(images / 255).argmax(1), classifier[1].weight.clone()

    def accuracy_under_attack(model):
        batch = (images / 255).requires_grad_()
        (slope,) = torch.autograd.grad(F.cross_entropy(model(batch), labels), batch)
        return (model((batch + 0.05 * slope.sign()).clamp(0, 1)).argmax(1) == labels).float().mean()

    robust = sb.adversarial_training(classifier, images, labels, radius=0.05, epochs=20, rate=3e-3)
    assert accuracy_under_attack(robust) > accuracy_under_attack(classifier) + 0.3
    assert torch.equal(classifier[1].weight, weights)
